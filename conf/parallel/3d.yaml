# Eight ranks: two each way.
dp: 2
tp: 2
pp: 2
