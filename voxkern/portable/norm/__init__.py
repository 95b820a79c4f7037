"""The norms in torch: `formulas` can be differentiated and traced, and `passes` spare time and memory."""
