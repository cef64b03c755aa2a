//! `holdWhen` as it is written: a list, or the words of the flag.

use std::{collections::BTreeSet, str::FromStr};

use serde::{Deserialize, Serialize};

use super::error::ConfigError;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Condition {
    Busy,
    Progress,
}

#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "Words", inline))]
#[serde(try_from = "Words")]
pub struct Conditions(pub BTreeSet<Condition>);

#[derive(Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(inline))]
#[serde(untagged, expecting = "expected busy, progress, or a list of both")]
enum Words {
    Joined(String),
    Listed(Vec<String>),
}

impl FromStr for Conditions {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let words = text.split(',').map(str::trim).filter(|_| text != "none");
        let conditions = words.map(str::parse).collect::<Result<_, _>>();
        conditions.map(Self).or(Err(ConfigError::Expected("busy, progress, busy,progress or none")))
    }
}

impl TryFrom<Words> for Conditions {
    type Error = ConfigError;

    fn try_from(words: Words) -> Result<Self, ConfigError> {
        match words {
            Words::Joined(text) => text.parse(),
            Words::Listed(words) if words.is_empty() => Ok(Self(BTreeSet::new())),
            Words::Listed(words) => words.join(",").parse(),
        }
    }
}
