# AdamW, as the schema has it by default.
name: adamw
