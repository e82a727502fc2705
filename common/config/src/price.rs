//! Model prices: a built-in table, overridden by `[prices.MODEL]`.

use super::ConfigError;
use super::document::ConfigLocation;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use std::sync::LazyLock;
use turno_types::money::{Usage, Usd};

static BUILT_IN_PRICES: LazyLock<IndexMap<String, Price>> = LazyLock::new(|| {
    let table: IndexMap<String, RawPriceConfig> =
        toml::from_str(include_str!("prices.toml")).expect("prices.toml is valid");
    table
        .into_iter()
        .filter_map(|(model, raw_price)| Some((model, Price { is_built_in: true, ..raw_price.merge_defaults(None)? })))
        .collect()
});

/// Each amount is for a million tokens.
#[derive(Clone, Debug)]
pub struct Price {
    input: Usd,
    output: Usd,
    cache_write: Usd,
    cache_write_1h: Usd,
    cache_read: Usd,
    long_prompt: Option<LongPrompt>,
    us_multiplier: f64,
    /// Whether `us_multiplier` applies.
    is_us_inference: bool,
    /// Whether it comes from the built-in table alone, which has no price for `speed = "fast"`.
    pub is_built_in: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct LongPrompt {
    /// The prompt size in tokens above which `times` applies.
    over: u64,
    /// Multiplies every price of such a request.
    times: f64,
}

impl Price {
    /// The price of a request whose `inference_geo` is `us`. A workspace can make that its default, so every upper
    /// bound uses this price.
    pub fn with_us_surcharge(&self) -> Self {
        Self { is_us_inference: true, ..self.clone() }
    }

    /// `long_cache_writes` is the number of cache-write tokens with a TTL of one hour.
    pub fn compute_cost(&self, usage: &Usage, long_cache_writes: u64) -> Usd {
        let long_cache_writes = long_cache_writes.min(usage.cache_creation_input_tokens);
        let prompt = [
            (usage.input_tokens, self.input),
            (usage.cache_read_input_tokens, self.cache_read),
            (usage.cache_creation_input_tokens - long_cache_writes, self.cache_write),
            (long_cache_writes, self.cache_write_1h),
        ];
        self.sum_costs(&prompt, usage.output_tokens)
    }

    /// Returns an upper bound on the cost of a request, for any mix of cache reads and writes.
    pub fn compute_max_cost(&self, prompt_tokens: u64, output_tokens: u64) -> Usd {
        let highest_rate = self.input.max(self.cache_read).max(self.cache_write).max(self.cache_write_1h);
        self.sum_costs(&[(prompt_tokens, highest_rate)], output_tokens)
    }

    fn sum_costs(&self, prompt: &[(u64, Usd)], output_tokens: u64) -> Usd {
        let prompt_tokens: u128 = prompt.iter().map(|(tokens, _)| u128::from(*tokens)).sum();
        let long_prompt_multiplier =
            self.long_prompt.filter(|long| prompt_tokens > long.over.into()).map_or(1.0, |long| long.times);
        let parts = prompt.iter().copied().chain([(output_tokens, self.output)]);
        let sum: u128 = parts.map(|(tokens, price)| u128::from(tokens) * price.0 as u128).sum();
        let region_multiplier = if self.is_us_inference { self.us_multiplier } else { 1.0 };
        let millionths = (long_prompt_multiplier * 1e3).ceil() as u128 * (region_multiplier * 1e3).round() as u128;
        let billionths = sum.saturating_mul(millionths).div_ceil(1_000_000 * 1_000_000);
        Usd(billionths.try_into().unwrap_or(i64::MAX))
    }
}

/// A key that is left out keeps its built-in value.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RawPriceConfig {
    #[schemars(with = "Option<f64>")]
    input: Option<Usd>,
    #[schemars(with = "Option<f64>")]
    output: Option<Usd>,
    /// With a TTL of five minutes. 1.25 times `input` for a model that is not built in.
    #[schemars(with = "Option<f64>")]
    cache_write: Option<Usd>,
    /// With a TTL of one hour. Twice `input` for a model that is not built in.
    #[schemars(with = "Option<f64>")]
    cache_write_1h: Option<Usd>,
    /// A tenth of `input` for a model that is not built in.
    #[schemars(with = "Option<f64>")]
    cache_read: Option<Usd>,
    long_prompt: Option<LongPrompt>,
    /// Multiplies every price of a request that is served with `inference_geo = "us"`. 1.1 by default.
    us_multiplier: Option<f64>,
}

impl RawPriceConfig {
    fn merge_defaults(self, defaults: Option<&Price>) -> Option<Price> {
        let input = self.input.or(defaults.map(|defaults| defaults.input))?;
        Some(Price {
            input,
            output: self.output.or(defaults.map(|defaults| defaults.output))?,
            cache_write: self
                .cache_write
                .unwrap_or(defaults.map_or(Usd(input.0 * 5 / 4), |defaults| defaults.cache_write)),
            cache_write_1h: self
                .cache_write_1h
                .unwrap_or(defaults.map_or(Usd(input.0 * 2), |defaults| defaults.cache_write_1h)),
            cache_read: self.cache_read.unwrap_or(defaults.map_or(Usd(input.0 / 10), |defaults| defaults.cache_read)),
            long_prompt: self.long_prompt.or(defaults.and_then(|defaults| defaults.long_prompt)),
            us_multiplier: self.us_multiplier.unwrap_or(defaults.map_or(1.1, |defaults| defaults.us_multiplier)),
            is_us_inference: false,
            is_built_in: false,
        })
    }
}

/// Holds the configured prices, and falls back on the built-in ones.
pub(super) struct PriceTable(IndexMap<String, Price>);

impl PriceTable {
    pub fn new(tables: IndexMap<String, RawPriceConfig>, location: &ConfigLocation) -> Result<Self, ConfigError> {
        let prices = tables.into_iter().map(|(model, raw_price)| {
            let location = location.get_key(&model);
            let is_times_in_range = raw_price.long_prompt.is_none_or(|long| (1.0..=1000.0).contains(&long.times));
            location.get_key("long_prompt").require_condition(is_times_in_range, "`times` must be from 1 to 1000")?;
            let is_in_range = raw_price.us_multiplier.is_none_or(|multiplier| (1.0..=1000.0).contains(&multiplier));
            location
                .get_key("us_multiplier")
                .require_condition(is_in_range, "`us_multiplier` must be from 1 to 1000")?;
            match raw_price.merge_defaults(find_price(&BUILT_IN_PRICES, &model)) {
                Some(price) => Ok((model, price)),
                None => {
                    Err(location
                        .build_error(format!("`{model}` has no built-in price; give both `input` and `output`")))
                }
            }
        });
        prices.collect::<Result<_, _>>().map(Self)
    }

    pub fn get_price(&self, model: &str) -> Option<&Price> {
        find_price(&self.0, model).or_else(|| find_price(&BUILT_IN_PRICES, model))
    }

    pub(crate) fn is_configured(&self, model: &str) -> bool {
        find_price(&self.0, model).is_some()
    }
}

/// A dated id, such as `claude-haiku-4-5-20251001`, has the price of its family.
fn find_price<'a>(prices: &'a IndexMap<String, Price>, model: &str) -> Option<&'a Price> {
    prices.get(model).or_else(|| {
        let (family, date) = model.rsplit_once(['-', '@'])?;
        prices.get(family).filter(|_| date.len() == 8 && date.bytes().all(|byte| byte.is_ascii_digit()))
    })
}
