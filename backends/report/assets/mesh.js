/* The ranks on the cluster's nodes. */

function coordinates(rank) {
  return AXES.map(([, size, stride]) => Math.floor(rank / stride) % size);
}

/* Where a stage has whole nodes they form a column; otherwise nodes flow like text. */
function meshLayout(width) {
  const perNode = plan.mesh.ranks_per_node;
  const nodes = plan.world_size / perNode;
  const stages = plan.stages.length;
  const across = perNode > 4 && nodes > 2 ? Math.ceil(perNode / 2) : perNode;
  const down = Math.ceil(perNode / across);
  const byStage = stages > 3 && nodes % stages === 0 && nodes / stages <= 4 * stages;
  const columns = byStage ? stages : clamp(Math.ceil(Math.sqrt(nodes * 5 * down / across)), 1, nodes);
  const rows = Math.ceil(nodes / columns);
  const cell = clamp((width - 1) / columns / (across + 0.8), 3.2, nodes > 2 ? 44 : 76);
  const [pitchX, pitchY, top] = [cell * (across + 0.8), cell * (down + 0.8), byStage ? 18 : 0];
  const corner = (node) => {
    const [column, row] = byStage ? [Math.floor(node / rows), node % rows] : [node % columns, Math.floor(node / columns)];
    return [column * pitchX + 1, top + row * pitchY + 1];
  };
  const place = (rank) => {
    const [x, y] = corner(Math.floor(rank / perNode));
    const slot = rank % perNode;
    return [x + cell * (0.3 + (slot % across)), y + cell * (0.3 + Math.floor(slot / across))];
  };
  return {
    nodes, byStage, cell, pitchX, corner, place, node: [cell * (across + 0.48), cell * (down + 0.48)],
    size: [Math.floor(columns * pitchX + 1), Math.ceil(top + rows * pitchY)],
  };
}

function shade(index, count) {
  const share = count > 1 ? index / (count - 1) : 0;
  return `hsl(${265 - 105 * share} 62% ${(count > 8 && index % 2 ? 58 : 49) - 10 * share}%)`;
}

function drawMesh(width, axis) {
  const layout = meshLayout(width);
  const { cell, place } = layout;
  const axes = AXES;
  const ranks = range(plan.world_size);
  const round = cell * 0.14;
  const side = cell * 0.88 - 2 * round;
  const squares = (members, colour) => svg("path", {
    d: members.map((rank) => `M${place(rank).map((at) => (at + round).toFixed(1))}h${side}v${side}h${-side}z`).join(""),
    fill: colour, stroke: colour, "stroke-width": 2 * round, "stroke-linejoin": "round",
  });
  const groups = range(axes[axis][1]).map(() => []);
  ranks.forEach((rank) => groups[coordinates(rank)[axis]].push(rank));
  const devices = svg("g", {}, groups.map((members, index) => squares(members, shade(index, groups.length))));
  const highlight = svg("g");
  const nameOf = (rank) => coordinates(rank).flatMap((at, index) => (axes[index][1] > 1 ? `${axes[index][0]} ${at}` : []));
  const element = picture("The ranks on their nodes", ...layout.size,
    range(layout.nodes).map(layout.corner).map(([x, y]) =>
      svg("rect", { x, y, width: layout.node[0], height: layout.node[1], rx: cell * 0.25, fill: COLOURS.paper, stroke: "#cfd7e3" })),
    layout.byStage && range(plan.stages.length).map((stage) =>
      text(stage * layout.pitchX + layout.node[0] / 2, 12, layout.pitchX > 60 ? `stage ${stage}` : String(stage), "middle", "small")),
    devices, highlight,
    cell > 55 && ranks.map((rank) => [`rank ${rank}`, ...nameOf(rank)].map((line, row, lines) =>
      text(place(rank)[0] + cell * 0.44, place(rank)[1] + cell * 0.44 + 12 * (row - lines.length / 2) + 10, line, "middle", row ? "small light" : "strong light"))));

  const focus = (rank) => {
    devices.setAttribute("opacity", rank === undefined ? 1 : 0.2);
    highlight.replaceChildren();
    if (rank === undefined) return null;
    const own = coordinates(rank);
    axes.forEach(([name, size, stride], index) => {
      highlight.append(squares(range(size).map((at) => rank + (at - own[index]) * stride), axisColour(name)));
    });
    highlight.append(squares([rank], COLOURS.ink));
    const stage = plan.stages[Math.floor(rank / (plan.world_size / plan.stages.length))];
    return `Rank ${rank}, on node ${Math.floor(rank / plan.mesh.ranks_per_node)}\n${nameOf(rank).join(", ")}\n${stage.calls}`;
  };
  const places = ranks.map(place);
  element.addEventListener("pointerleave", () => focus());
  return explain(element, (x, y) =>
    focus(ranks.find((rank) => x >= places[rank][0] && x < places[rank][0] + cell && y >= places[rank][1] && y < places[rank][1] + cell)));
}

function meshSection() {
  const [axes, perNode] = [AXES, plan.mesh.ranks_per_node];
  const used = range(axes.length).filter((index) => axes[index][1] > 1);
  let axis = used[0] ?? 0;
  const view = panel((width) => {
    const [name, size] = axes[axis];
    const shown = size > 12 ? [0, Math.floor(size / 2), size - 1] : range(size);
    const key = size > 1 && legend(shown.map((index) => [`${name} ${index}`, shade(index, size)]));
    return [html("div", { class: "scroll" }, drawMesh(width, axis)), key];
  });
  const describe = ([name, size, stride]) => {
    const where = perNode % (size * stride) === 0 ? "within a node" : "across nodes";
    return html("span", {}, " ", swatch(axisColour(name)), `${AXIS_NAMES[name] ?? name} (${size} ranks ${where})`);
  };
  return section({
    id: "mesh", title: "The mesh on the cluster", basis: "predicted",
    caption: [
      `${counted(plan.world_size / perNode, "node")} of ${counted(perNode, DEVICE)}.`,
      used.length > 0 && [" Point at a rank to see its groups:", used.map((index) => describe(axes[index]))],
    ],
    controls: choice("Colour", used.map((index) => `colour by ${axes[index][0]}`), 0, (index) => { axis = used[index]; view.redraw(); }),
  }, view);
}
