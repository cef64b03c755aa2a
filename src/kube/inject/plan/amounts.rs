//! A container's request and limit for one resource.

use serde_json::Value;

use super::{
    json::{Get, Object},
    quantity::Quantity,
    settings::ResourceSettings,
};

#[derive(Clone, Default, PartialEq)]
pub struct Amounts {
    pub request: Option<Quantity>,
    pub limit: Option<Quantity>,
}

impl Amounts {
    pub fn read(resources: &Value, name: &str) -> Self {
        let amount = |kind| Quantity::read(resources.at(kind).at(name));
        Self { request: amount("requests"), limit: amount("limits") }
    }

    /// Applies the user's settings. An amount that was not given follows the one that was, as far
    /// as it must to keep the two valid, or equal in a Guaranteed pod.
    pub fn set(&mut self, given: &ResourceSettings, is_guaranteed: bool) {
        self.request = given.request.clone().unwrap_or(self.request.take());
        self.limit = given.limit.clone().unwrap_or(self.limit.take());
        let (Some(request), Some(limit)) = (&mut self.request, &mut self.limit) else { return };
        match (&given.request, &given.limit) {
            (Some(_), None) if is_guaranteed || request > limit => *limit = request.clone(),
            (None, Some(_)) if is_guaranteed || request > limit => *request = limit.clone(),
            _ => {}
        }
    }

    pub fn write(self, resources: &mut Object, name: &str) {
        for (kind, amount) in [("requests", self.request), ("limits", self.limit)] {
            let mut amounts =
                resources.get(kind).and_then(Value::as_object).cloned().unwrap_or_default();
            // An equal amount keeps its spelling, which may be the API server's. So does a zero.
            if amounts.get(name).and_then(Quantity::read) != amount {
                match amount {
                    Some(amount) => amounts.insert(name.into(), amount.written),
                    None => amounts.shift_remove(name),
                };
            }
            match amounts.is_empty() {
                true => resources.shift_remove(kind),
                false => resources.insert(kind.into(), amounts.into()),
            };
        }
    }
}
