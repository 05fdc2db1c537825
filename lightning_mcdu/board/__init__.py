"""The Uncertainty tab of TensorBoard. It reads exports, writes nothing, and never imports torch."""
