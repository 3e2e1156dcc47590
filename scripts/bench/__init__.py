"""The benchmark. Every timing runs in a process of its own."""
