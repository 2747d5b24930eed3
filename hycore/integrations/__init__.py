"""Adapters for other engines. Each imports its engine, so `import hycore` imports none of them."""
