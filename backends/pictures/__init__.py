"""Pictures of the IR: a graph as DOT or SVG, and a schedule as a Perfetto trace."""

from shardwright.backends.pictures.dot import graph_dot
from shardwright.backends.pictures.svg import has_graphviz, render_svg
from shardwright.backends.pictures.timeline import Span, Timeline, perfetto_trace

__all__ = ["Span", "Timeline", "graph_dot", "has_graphviz", "perfetto_trace", "render_svg"]
