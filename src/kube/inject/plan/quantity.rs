//! A Kubernetes quantity, such as `100m` or `32Mi`.

use serde_json::Value;

/// Quantities compare by amount, and keep the spelling that they came with.
#[derive(Clone, Debug)]
pub struct Quantity {
    pub thousandths: u128,
    pub written: Value,
}

impl Quantity {
    /// `None` for anything else, and for zero, which to Kubernetes is no amount at all.
    pub fn read(value: &Value) -> Option<Self> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
        let power = |units: [&str; 6], suffix| {
            units.iter().zip(1..).find(|(unit, _)| **unit == suffix).map(|(_, power)| power)
        };
        let scale = match text.strip_prefix(number)? {
            "" => 1.0,
            "m" => 0.001,
            suffix => match power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"], suffix) {
                Some(power) => 1024_f64.powi(power),
                None => 1000_f64.powi(power(["k", "M", "G", "T", "P", "E"], suffix)?),
            },
        };
        let amount = number.parse::<f64>().ok()? * scale * 1000.0;
        let thousandths = Some(amount.round() as u128).filter(|amount| *amount > 0)?;
        Some(Self { thousandths, written: value.clone() })
    }

    /// At least this amount, in millicores or in whole KiB.
    pub fn at_least(thousandths: u128, resource: &str) -> Self {
        let (unit, suffix) = if resource == "cpu" { (1, "m") } else { (1_024_000, "Ki") };
        let count = thousandths.div_ceil(unit);
        Self { thousandths: count.saturating_mul(unit), written: format!("{count}{suffix}").into() }
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.thousandths == other.thousandths
    }
}

impl Eq for Quantity {}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.thousandths.cmp(&other.thousandths)
    }
}
