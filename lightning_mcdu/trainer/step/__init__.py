"""Recording a step, and verifying what it predicts. docs/architecture.md describes the stages."""
