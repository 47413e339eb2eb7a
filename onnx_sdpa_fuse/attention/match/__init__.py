"""From a graph to a `Block` or a `Refusal` for each Softmax. Nothing here changes the graph."""
