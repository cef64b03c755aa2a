//! YAML and JSON as kubectl reads them, edited in place so that only our lines change.

mod edit;
pub mod emit;
mod parse;
mod scalar;
mod splice;
mod tree;

pub use parse::{Documents, ParseError};
