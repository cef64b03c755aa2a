//! How the parts of a check that are not plain data are saved for `readylatch probe`.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{header::HeaderName, uri::PathAndQuery};
use serde::{Deserialize, Deserializer, Serializer, de::Error};

use crate::duration;

pub(crate) trait AsText: Sized {
    fn to_text(&self) -> String;
    fn from_text(text: &str) -> Option<Self>;
}

pub(crate) fn serialize<S: Serializer>(
    value: &impl AsText,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&value.to_text())
}

pub(crate) fn deserialize<'de, T: AsText, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<T, D::Error> {
    T::from_text(&String::deserialize(deserializer)?).ok_or_else(|| Error::custom("a bad value"))
}

/// Text that may be a secret is in base64, as in a Kubernetes Secret. That protects nothing, but
/// whoever prints the file to look at something else does not show it.
impl AsText for String {
    fn to_text(&self) -> String {
        BASE64_STANDARD.encode(self)
    }

    fn from_text(text: &str) -> Option<Self> {
        Self::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok()
    }
}

/// A query may hold a token.
impl AsText for PathAndQuery {
    fn to_text(&self) -> String {
        self.to_string().to_text()
    }

    fn from_text(text: &str) -> Option<Self> {
        String::from_text(text)?.parse().ok()
    }
}

impl AsText for HeaderName {
    fn to_text(&self) -> String {
        self.to_string()
    }

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

/// Reading it back as a flag's value bounds it, so that no deadline can overflow.
impl AsText for Duration {
    fn to_text(&self) -> String {
        duration::exact(*self)
    }

    fn from_text(text: &str) -> Option<Self> {
        duration::parse(text).ok()
    }
}
