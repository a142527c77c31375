"""From a formula and a frame, to an additive model and its x. formulaic parses, and codes the factors."""
