//! The overview's bar charts.

use super::format::*;
use jiff::Timestamp;
use std::time::Duration;
use turno_core::time_series::Period;
use turno_types::api::State;
use turno_types::money::Usd;

pub struct Chart {
    pub title: &'static str,
    /// The aggregate over the whole time range.
    pub headline: String,
    pub note: String,
    /// The value of a full-height bar. Empty if there are no bars.
    pub max_label: String,
    pub bars: Vec<ChartBar>,
}

/// `x`, `width` and heights are in percent.
pub struct ChartBar {
    pub start: Timestamp,
    pub label: String,
    pub x: f32,
    pub width: f32,
    /// From back to front, each with its class and its height.
    pub layers: Vec<(&'static str, f32)>,
}

pub fn build_charts(periods: &[Period]) -> [Chart; 4] {
    let total = Period::sum(periods);
    let count_ended = |period: &Period| period.counts.keys().map(|state| period.count(*state)).sum::<u64>();
    let latency = |period: &Period, quantile| period.latency(quantile).unwrap_or_default();
    let ended_count = count_ended(&total);
    let failed_count = total.count(State::Failed);
    let completed_count = total.count(State::Completed);
    let format_number = |value: f64| (value as u64).format_thousands();
    let cost_per_task = Usd(total.cost.0 / ended_count.max(1) as i64);
    let failed_percent = 100.0 * failed_count as f64 / ended_count.max(1) as f64;

    let throughput = Chart::from_periods(periods, format_number, |period| {
        let ended_count = count_ended(period);
        let completed_count = period.count(State::Completed);
        let label =
            format!("{} ended, {} completed", ended_count.format_thousands(), completed_count.format_thousands());
        let uncancelled_count = completed_count + period.count(State::Failed);
        (
            label,
            vec![
                ("cancelled", ended_count as f64),
                ("failed", uncancelled_count as f64),
                ("completed", completed_count as f64),
            ],
        )
    });
    let latencies = Chart::from_periods(
        periods,
        |seconds| Duration::from_secs_f64(seconds).format_short(),
        |period| {
            let median = latency(period, 0.5);
            let p95 = latency(period, 0.95);
            let label = format!("median about {}, 95% within {}", median.format_short(), p95.format_short());
            (label, vec![("running faint", p95.as_secs_f64()), ("running", median.as_secs_f64())])
        },
    );
    let errors = Chart::from_periods(periods, format_number, |period| {
        let failed_count = period.count(State::Failed);
        (format!("{} failed", failed_count.format_thousands()), vec![("failed", failed_count as f64)])
    });
    let spend = Chart::from_periods(
        periods,
        |amount| Usd(amount as i64).to_string(),
        |period| (period.cost.to_string(), vec![("plain", period.cost.0 as f64)]),
    );

    let (median, p95) = match total.latency(0.5) {
        Some(median) => {
            (format!("≈ {}", median.format_short()), format!("median; 95% in {}", latency(&total, 0.95).format_short()))
        }
        None => ("–".into(), "from submission or reply to end".into()),
    };
    [
        throughput.with_caption(
            "Throughput",
            ended_count.format_count("task"),
            format!("{} completed", completed_count.format_thousands()),
        ),
        latencies.with_caption("Latency", median, p95),
        errors.with_caption(
            "Errors",
            format!("{} failed", failed_count.format_thousands()),
            format!("{failed_percent:.1}% of those ended"),
        ),
        spend.with_caption("Spend", total.cost.to_string(), format!("{cost_per_task} a task")),
    ]
}

impl Chart {
    fn from_periods(
        periods: &[Period],
        format_value: impl Fn(f64) -> String,
        read_period: impl Fn(&Period) -> (String, Vec<(&'static str, f64)>),
    ) -> Self {
        let samples: Vec<_> = periods.iter().map(read_period).collect();
        let max_value = samples.iter().flat_map(|(_, layers)| layers).map(|(_, value)| *value).fold(0.0, f64::max);
        let step = 100.0 / periods.len() as f32;
        let bars = periods.iter().zip(samples).enumerate().map(|(index, (period, (label, layers)))| {
            // A minimum height of 2% keeps small values visible.
            let to_layer =
                |(class, value): (_, f64)| (value > 0.0).then(|| (class, (100.0 * value / max_value).max(2.0) as f32));
            let layers = layers.into_iter().filter_map(to_layer).collect();
            ChartBar { start: period.start.to_timestamp(), label, x: step * index as f32, width: step * 0.75, layers }
        });
        let bars = bars.filter(|bar| !bar.layers.is_empty()).collect();
        let max_label = if max_value > 0.0 { format_value(max_value) } else { String::new() };
        Self { title: "", headline: String::new(), note: String::new(), max_label, bars }
    }

    fn with_caption(self, title: &'static str, headline: String, note: String) -> Self {
        Self { title, headline, note, ..self }
    }
}
