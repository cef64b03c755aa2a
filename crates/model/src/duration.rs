//! Durations as people write and read them.

use std::time::Duration;

pub use gate::millis;
use serde::{Deserialize, Serialize};

/// Keeps every sum of a clock reading and a duration far from overflow.
pub const MAX: Duration = Duration::from_secs(365 * 24 * 3600);

/// The longest pause or drain. Each must expire, or a forgotten one would shield a hung app.
pub const MAX_OVERRIDE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DurationError {
    #[error("expected a duration with a unit, such as 900ms, 30s, 5m or 1h30m")]
    Malformed,
    #[error("a duration is at most 365d")]
    TooLong,
    #[error("the duration must be at least 1ms")]
    Zero,
    #[error("the maximum is {}; call again before it runs out", rough(MAX_OVERRIDE))]
    OverrideTooLong,
    #[error("{0}, or `never`")]
    OrNever(Box<Self>),
}

pub fn parse(text: &str) -> Result<Duration, DurationError> {
    let text = text.trim();
    // To humantime `M` is a month, which nobody who writes `5M` here means.
    let has_unit = text.ends_with(|c: char| c.is_ascii_lowercase()) && !text.contains('M');
    match humantime::parse_duration(text) {
        Ok(duration) if has_unit && duration <= MAX => Ok(duration),
        Ok(_) if has_unit => Err(DurationError::TooLong),
        _ => Err(DurationError::Malformed),
    }
}

pub fn parse_positive(text: &str) -> Result<Duration, DurationError> {
    Some(parse(text)?).filter(|duration| millis(*duration) > 0).ok_or(DurationError::Zero)
}

/// The length of a pause or a drain.
pub fn parse_override(text: &str) -> Result<Duration, DurationError> {
    Some(parse_positive(text)?)
        .filter(|it| *it <= MAX_OVERRIDE)
        .ok_or(DurationError::OverrideTooLong)
}

/// A time limit as a user sets it. `never` overrides an inherited limit, which leaving the
/// setting out does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String", inline))]
#[serde(try_from = "String", into = "String")]
pub enum Limit {
    Never,
    After(Duration),
}

impl Limit {
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::After(duration) => Some(duration),
        }
    }
}

impl TryFrom<String> for Limit {
    type Error = DurationError;

    fn try_from(text: String) -> Result<Self, DurationError> {
        match text.trim() {
            "never" => Ok(Self::Never),
            text => parse(text).map(Self::After).map_err(|e| DurationError::OrNever(e.into())),
        }
    }
}

impl From<Limit> for String {
    fn from(limit: Limit) -> Self {
        limit.duration().map_or("never".into(), exact)
    }
}

/// The exact value, in a form that [`parse`] reads back.
pub fn exact(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace(' ', "")
}

/// The value to the precision that a person cares about.
pub fn rough(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.subsec_millis()),
        seconds @ 1..10 => match duration.subsec_millis() / 100 {
            0 => format!("{seconds}s"),
            tenths => format!("{seconds}.{tenths}s"),
        },
        seconds @ 10..3600 => exact(Duration::from_secs(seconds)),
        seconds @ 3600..172_800 => match seconds / 60 % 60 {
            0 => format!("{}h", seconds / 3600),
            minutes => format!("{}h{minutes}m", seconds / 3600),
        },
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn rough_ms(ms: u64) -> String {
    rough(Duration::from_millis(ms))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_needs_a_unit_and_a_sane_size() {
        assert_eq!(parse("1h30m"), Ok(Duration::from_secs(5400)));
        assert_eq!(parse("1.5s"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse("0s"), Ok(Duration::ZERO));
        for bad in ["", "0", "30", "-1s", "5M", "fast", "366d", "99999999999999999999999s"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn rough_drops_what_nobody_reads() {
        let shown =
            [900, 1250, 61_400, 7_260_000, 400_000_000].map(Duration::from_millis).map(rough);
        assert_eq!(shown, ["900ms", "1.2s", "1m1s", "2h1m", "4d"]);
    }
}
