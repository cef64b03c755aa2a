//! Checks that are too large to stand beside the code that they check. No release contains them.
//!
//! `proof` explores the gate's states, `simulation` compares an injected pod with its twin, and
//! `fuzz` says what must hold for any input to a parser. The first two must also find each `fault`.

#[cfg(test)]
mod fault;
pub mod fuzz;
#[cfg(test)]
mod proof;
#[cfg(all(test, feature = "kube"))]
mod simulation;
