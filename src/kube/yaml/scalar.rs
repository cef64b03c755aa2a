//! What a scalar means to kubectl, which reads YAML 1.1: `0400` is 256, and `on` is true.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Number, Value};

pub fn tagged(text: &str, core_tag: Option<&str>) -> Value {
    match core_tag {
        Some("int" | "float" | "bool" | "null") => plain(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_whitespace().collect::<String>());
            bytes.map_or_else(|_| text.into(), |bytes| String::from_utf8_lossy(&bytes).into())
        }
        _ => text.into(),
    }
}

pub fn plain(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ => number(text).map_or_else(|| text.into(), Value::Number),
    }
}

/// In any spelling of upper and lower case, since readers differ there.
pub fn could_be_other_than_text(text: &str) -> bool {
    !plain(&text.to_ascii_lowercase()).is_string()
}

fn number(text: &str) -> Option<Number> {
    if !text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) {
        return None;
    }
    let text = text.replace('_', "");
    integer(&text).or_else(|| {
        let is_decimal = text.chars().all(|c| c.is_ascii_digit() || "+-.eE".contains(c));
        let float: f64 = text.parse().ok().filter(|_| is_decimal)?;
        // On its way through JSON, 1.0 becomes 1.
        if float.fract() == 0.0 && float.abs() < 1e15 {
            Some((float as i64).into())
        } else {
            Number::from_f64(float)
        }
    })
}

fn integer(text: &str) -> Option<Number> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) = [(16, "0x"), (8, "0o"), (2, "0b"), (8, "0")]
        .into_iter()
        .find_map(|(radix, prefix)| {
            Some((radix, unsigned.strip_prefix(prefix).filter(|rest| !rest.is_empty())?))
        })
        .unwrap_or((10, &unsigned));
    let magnitude = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if text.starts_with('-') {
        0_i64.checked_sub_unsigned(magnitude).map(Number::from)
    } else {
        Some(magnitude.into())
    }
}

#[cfg(test)]
mod tests {

    use serde_json::json;

    use super::*;

    /// The values are those that `kubectl label --local -o json` prints.
    #[test]
    fn plain_scalars_mean_what_kubectl_takes_them_to() {
        let texts = "0400 0o17 0x1F 1_000 0b11 089 1e3 1. .5 +1 yes Y n oN ~ 2001-01-01 12:30 -0b11 0_7 1e400 _1 1e 0";
        assert_eq!(
            Value::from_iter(texts.split(' ').map(plain)),
            json!([
                256,
                15,
                31,
                1000,
                3,
                89,
                1000,
                1,
                0.5,
                1,
                true,
                true,
                false,
                "oN",
                null,
                "2001-01-01",
                "12:30",
                -3,
                7,
                "1e400",
                "_1",
                "1e",
                0
            ])
        );
    }
}
