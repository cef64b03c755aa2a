//! What a namespace's LimitRanges do to a container. This mirrors
//! plugin/pkg/admission/limitranger/admission.go.

use serde_json::Value;

use super::{amounts::Amounts, cluster::Surroundings, json::Get, quantity::Quantity};

/// What the LimitRanges ask of each container, for one resource.
pub struct Bounds {
    min: Option<Quantity>,
    max: Option<Quantity>,
    ratio: Option<Quantity>,
    defaults: Amounts,
}

impl Bounds {
    pub fn read(around: Surroundings, name: &str) -> Self {
        let ranges = around.limit_ranges("Container");
        let all = |key| {
            ranges.clone().filter_map(move |range: &Value| Quantity::read(range.at(key).at(name)))
        };
        let (min, max) = (all("min").max(), all("max").min());
        // If the apps and the sidecar each keep the ratio for a pod, so does their sum.
        let ratios = ranges.clone().chain(around.limit_ranges("Pod"));
        let ratio = ratios
            .filter_map(|range| Quantity::read(range.at("maxLimitRequestRatio").at(name)))
            .min();
        // As in `SetDefaults_LimitRangeItem` in pkg/apis/core/v1/defaults.go.
        let limit = all("default").next().or(max.clone());
        let request = all("defaultRequest").next().or(limit.clone()).or(min.clone());
        Self { min, max, ratio, defaults: Amounts { request, limit } }
    }

    /// A default that was meant for an app would be far too much for the sidecar.
    pub fn needs_limit(&self) -> bool {
        self.defaults.limit.is_some() || self.ratio.is_some()
    }

    pub fn needs_request(&self) -> bool {
        self.defaults.request.is_some()
    }

    /// A container's amounts as the API server will store them.
    pub fn admitted(&self, resources: &Value, name: &str) -> Amounts {
        let mut amounts = self.with_defaults(Amounts::read(resources, name));
        // A request of zero is not a missing one.
        if !resources.at("requests").at(name).is_null() {
            amounts.request = Amounts::read(resources, name).request;
        }
        amounts
    }

    pub fn with_defaults(&self, Amounts { request, limit }: Amounts) -> Amounts {
        let request = request.or(limit.clone()).or(self.defaults.request.clone());
        Amounts { request, limit: limit.or(self.defaults.limit.clone()) }
    }

    pub fn fit(&self, amounts: &mut Amounts, name: &str) {
        for amount in [&mut amounts.request, &mut amounts.limit].into_iter().flatten() {
            *amount = self.min.clone().filter(|min| min > amount).unwrap_or(amount.clone());
            *amount = self.max.clone().filter(|max| max < amount).unwrap_or(amount.clone());
        }
        if let (Some(request), Some(limit)) = (&mut amounts.request, &mut amounts.limit) {
            *limit = request.clone().max(limit.clone());
            if let Some(least) = self.least_request(limit).filter(|it| *it > request.thousandths) {
                *request = Quantity::at_least(least, name).min(limit.clone());
            }
        }
    }

    fn least_request(&self, limit: &Quantity) -> Option<u128> {
        Some(limit.thousandths.saturating_mul(1000).div_ceil(self.ratio.as_ref()?.thousandths))
    }

    pub fn allows(&self, Amounts { request, limit }: &Amounts) -> bool {
        let keeps_ratio = || match (request, limit) {
            (Some(request), Some(limit)) => Some(request.thousandths) >= self.least_request(limit),
            _ => false,
        };
        *request >= self.min
            && (limit.is_none() || request <= limit)
            && (self.max.is_none() || *limit <= self.max)
            && (self.ratio.is_none() || keeps_ratio())
    }
}
