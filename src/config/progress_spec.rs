//! `progress` as it is written: a check, or the word `activity`.

use std::{fmt, str::FromStr};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{
    check_spec::{CheckDefaults, CheckSpec},
    check_url,
    container::{Progress, ProgressSource},
    error::ConfigError,
};

pub const ACTIVITY: &str = "activity";

#[derive(Clone, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(rename = "Progress"))]
#[serde(rename_all = "lowercase")]
pub enum ProgressSpec {
    /// The app's own CPU time or disk I/O.
    Activity,
    #[serde(untagged)]
    Check(Box<CheckSpec>),
}

impl ProgressSpec {
    pub fn check(&self) -> Option<&CheckSpec> {
        match self {
            Self::Activity => None,
            Self::Check(check) => Some(check),
        }
    }

    pub fn resolve(self, defaults: &CheckDefaults) -> Result<Progress, ConfigError> {
        match self {
            Self::Activity => Ok(Progress { source: ProgressSource::Activity, pattern: None }),
            Self::Check(check) => check.resolve_progress(defaults),
        }
    }
}

impl FromStr for ProgressSpec {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        match text.trim() {
            ACTIVITY => Ok(Self::Activity),
            word if !word.contains(':') => Err(ConfigError::Expected(
                "activity, a file as file:///PATH, or a check such as http://:8080/progress",
            )),
            _ => Ok(Self::Check(check_url::parse_progress(text)?.into())),
        }
    }
}

/// An untagged enum would lose the place and the words of an error within the check.
impl<'de> Deserialize<'de> for ProgressSpec {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(WordOrCheck)
    }
}

struct WordOrCheck;

impl<'de> Visitor<'de> for WordOrCheck {
    type Value = ProgressSpec;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("`activity`, or a check such as {httpGet: {path: /progress, port: 8080}}")
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<ProgressSpec, E> {
        // The text is not repeated, because it may be a URL with a password.
        let expected = || E::custom(format!("expected {}", &self as &dyn de::Expected));
        (word == ACTIVITY).then_some(ProgressSpec::Activity).ok_or_else(expected)
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<ProgressSpec, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(fields)).map(ProgressSpec::Check)
    }
}
