//! YAML and JSON as kubectl reads them, edited in place so that only our lines change.
//!
//! `parse` turns the parser's events into a `tree` whose nodes know their place in the text. Given
//! the value that a document should have, `edit` changes the text of the members that differ, and
//! `emit` writes the new values. The result is parsed again, and is used only if it means what was wanted.
//!
//! The editing crates that we know of follow YAML 1.2, where `on`, `0400` and merge keys mean other
//! things than they do to kubectl.

mod edit;
pub(crate) mod emit;
pub(crate) mod parse;
mod tree;

pub(crate) use self::edit::rewrite;
