//! Checks of the gate and the parsers that are too large to stand beside them. No release holds this.

pub mod fuzz;
#[cfg(test)]
mod simulation;
