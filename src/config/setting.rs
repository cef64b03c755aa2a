//! A setting: one row that is a flag, a variable and an annotation alike.

use std::collections::BTreeMap;

use super::error::ConfigError;

/// Settings as text, by name.
pub type RawSettings = BTreeMap<String, String>;

/// A value that can be given as the flag `--NAME`, and to inject as the annotation
/// `readylatch/NAME`.
pub struct Setting<T> {
    pub name: &'static str,
    pub takes: Takes,
    pub help: &'static str,
    /// Reads the text, and stores the value unless `T` has one of its own.
    pub fill: fn(&mut T, &str) -> Result<(), ConfigError>,
}

/// What follows the flag, by its name in `--help`.
#[derive(Clone, Copy)]
pub enum Takes {
    One(&'static str),
    /// The flag can be repeated, and its values are joined by commas.
    Many(&'static str),
    /// The flag alone means `true`.
    Nothing,
}

pub trait Settings: Sized + 'static {
    const SETTINGS: &[Setting<Self>];

    /// Fills each gap for which `lookup` has a text.
    fn fill<'a>(&mut self, lookup: impl Fn(&str) -> Option<&'a String>) -> Result<(), ConfigError> {
        Self::SETTINGS.iter().try_for_each(|Setting { name, fill, .. }| {
            lookup(name).map_or(Ok(()), |text| fill(self, text).map_err(|e| e.under(name)))
        })
    }
}

pub fn set<T>(field: &mut Option<T>, value: T) -> Result<(), ConfigError> {
    field.get_or_insert(value);
    Ok(())
}
