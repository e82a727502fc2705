//! Converts the usage of a model request to its cost.

use super::{BilledUsage, Billing};
use turno_config::{Config, Price};
use turno_core::task::snapshot::AgentSnapshot;
use turno_types::money::Usd;

/// The prices that apply to one task's requests. A model without a price costs 0.
pub struct Pricing<'a> {
    price: Option<&'a Price>,
    snapshot: &'a AgentSnapshot,
    is_economy: bool,
}

impl<'a> Pricing<'a> {
    pub fn new(config: &'a Config, snapshot: &'a AgentSnapshot) -> Self {
        Self { price: config.get_price(&snapshot.model), snapshot, is_economy: false }
    }

    pub fn with_economy_discount(self) -> Self {
        Self { is_economy: true, ..self }
    }

    pub fn price_usage(&self, billed: &BilledUsage) -> Usd {
        let is_us_inference = match &billed.inference_geo {
            Some(region) => region == "us",
            // A gateway may drop the field from `usage`. The template is compact JSON, so this needs no parsing.
            None => self.snapshot.request_template.as_str().contains(r#""inference_geo":"us""#),
        };
        self.apply_price(|price| match is_us_inference {
            true => price.with_us_surcharge().compute_cost(&billed.usage, billed.cache_write_1h_tokens),
            false => price.compute_cost(&billed.usage, billed.cache_write_1h_tokens),
        })
    }

    pub fn get_max_cost(&self, prompt_tokens: u64, output_tokens: u64) -> Usd {
        self.apply_price(|price| price.with_us_surcharge().compute_max_cost(prompt_tokens, output_tokens))
    }

    /// The charge for a request that produced no turn. `request_ceiling` is the most that it could have cost, and
    /// `prompt_bound` is an upper bound on its prompt tokens.
    pub fn price_failure(&self, billing: &Billing, request_ceiling: Usd, prompt_bound: u64) -> Usd {
        match billing {
            Billing::Free => Usd(0),
            Billing::AtMost(billed) if billed.usage.count_prompt_tokens() == 0 => {
                self.get_max_cost(prompt_bound, billed.usage.output_tokens).min(request_ceiling)
            }
            Billing::Exact(billed) | Billing::AtMost(billed) => self.price_usage(billed),
            Billing::Unknown => request_ceiling,
        }
    }

    fn apply_price(&self, compute_cost: impl Fn(&Price) -> Usd) -> Usd {
        let cost = self.price.map_or(Usd(0), compute_cost);
        if self.is_economy { cost.with_batch_discount() } else { cost }
    }
}
