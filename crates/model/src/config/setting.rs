//! A setting: one row that is a flag, a variable and an annotation alike.

use std::{collections::BTreeMap, marker::PhantomData};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    builder::{BoolishValueParser, TypedValueParser},
};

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

/// A flag for each of `T`'s settings. The values stay text, because annotations set the same things
/// and are read the same way, and because clap's errors would repeat a URL's password.
pub struct SettingFlags<T>(pub RawSettings, PhantomData<T>);

impl<T: Settings> Args for SettingFlags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::SETTINGS.iter().map(|Setting { name, takes, help, .. }| {
            let flag = Arg::new(name).long(name).help(help);
            match takes {
                Takes::One(value_name) => flag.value_name(value_name),
                Takes::Many(value_name) => flag.value_name(value_name).action(ArgAction::Append),
                // `--NAME=false` undoes what an earlier inject was told.
                Takes::Nothing => (flag.value_name("BOOL").num_args(0..=1).require_equals(true))
                    .default_missing_value("true")
                    .hide_possible_values(true)
                    .value_parser(BoolishValueParser::new().map(|is_on| is_on.to_string())),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Settings> FromArgMatches for SettingFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name: &str| {
            let values = Vec::from_iter(matches.get_many::<String>(name)?.map(String::as_str));
            Some((name.into(), values.join(",")))
        };
        Ok(Self(
            T::SETTINGS.iter().filter_map(|setting| given(setting.name)).collect(),
            PhantomData,
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|newer| self.0.extend(newer.0))
    }
}
