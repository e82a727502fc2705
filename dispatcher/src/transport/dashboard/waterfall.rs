//! A task's spans, laid out as bars.

use super::format::*;
use std::collections::HashMap;
use std::time::Duration;
use turno_core::timeline::{Span, SpanDetail, WaitCause};
use turno_types::api::{Outcome, ReviewKind};
use turno_types::id::CallId;
use turno_types::time::Time;

pub struct Waterfall {
    pub rows: Vec<WaterfallRow>,
    /// The time for which the task was open: the sum of its runs.
    pub total: Duration,
    /// The time between its runs, in which it was finished and awaited nothing.
    pub between_runs: Duration,
    /// The part of `total` in which a model request or a tool call was in flight.
    pub active_duration: Duration,
    /// The positions of compressed gaps, in percent.
    pub axis_breaks: Vec<f64>,
}

pub struct WaterfallRow {
    pub label: String,
    pub note: String,
    pub call: Option<CallId>,
    pub is_nested: bool,
    pub duration: Duration,
    /// From back to front.
    pub bars: Vec<WaterfallBar>,
}

/// `x` and `width` are in percent.
pub struct WaterfallBar {
    pub class: String,
    pub x: f64,
    pub width: f64,
}

/// Maps times to positions. Long gaps are compressed, because an approval takes hours and a tool call milliseconds.
struct Scale {
    start: Time,
    /// The start and end of each compressed gap, in order.
    compressed_gaps: Vec<(Time, Time)>,
    /// The drawn length of each compressed gap.
    compressed_micros: f64,
    total_micros: f64,
}

impl Waterfall {
    pub fn from_spans(spans: &[Span], now: Time) -> Self {
        let get_end = |span: &Span| span.end.map_or(now.max(span.start), |end| end.time);
        let list_active_intervals = |span: &Span| match &span.detail {
            SpanDetail::ModelRequest(_) => vec![(span.start, get_end(span))],
            SpanDetail::Call(call) => {
                call.attempts.iter().map(|attempt| (attempt.start, attempt.end.unwrap_or(get_end(span)))).collect()
            }
            _ => Vec::new(),
        };
        let start = spans.first().map_or(now, |root| root.start);
        let end = spans.iter().map(get_end).max().unwrap_or(now);
        let (scale, active_duration) = Scale::new(start, end, spans.iter().flat_map(list_active_intervals).collect());

        let mut turn_count = 0;
        let mut build_row = |span: &Span, is_nested| {
            let (label, note, class) = describe_span(span, &mut turn_count)?;
            let mut row = WaterfallRow {
                label,
                note,
                call: None,
                is_nested,
                duration: get_end(span).duration_since(span.start),
                bars: Vec::new(),
            };
            if let SpanDetail::Call(call) = &span.detail {
                let active_intervals = list_active_intervals(span);
                row.call = Some(call.id);
                row.duration = active_intervals.iter().map(|(start, end)| end.duration_since(*start)).sum();
                row.bars.push(scale.build_bar(
                    if active_intervals.is_empty() { &class } else { "plain faint" },
                    span.start,
                    get_end(span),
                ));
                for (attempt, (start, end)) in call.attempts.iter().zip(active_intervals) {
                    row.bars.push(scale.build_bar(if attempt.error.is_some() { "error" } else { &class }, start, end));
                }
            } else {
                row.bars.push(scale.build_bar(&class, span.start, get_end(span)));
            }
            Some(row)
        };
        // A call's child spans follow it directly.
        let mut groups = Vec::<Vec<WaterfallRow>>::new();
        let mut group_by_call = HashMap::new();
        for span in spans {
            match span.parent.and_then(|parent| group_by_call.get(&parent).copied()) {
                Some(group) => Vec::extend(&mut groups[group], build_row(span, true)),
                None => {
                    group_by_call.extend(matches!(span.detail, SpanDetail::Call(_)).then_some((span.id, groups.len())));
                    groups.push(build_row(span, false).into_iter().collect());
                }
            }
        }
        let axis_breaks = scale
            .compressed_gaps
            .iter()
            .map(|(start, end)| scale.to_percent(*start).midpoint(scale.to_percent(*end)))
            .collect();
        let runs: Vec<_> = spans.iter().filter(|span| matches!(span.detail, SpanDetail::Run(_))).collect();
        let between_runs =
            runs.array_windows().map(|[earlier, later]| later.start.duration_since(get_end(earlier))).sum();
        let total = end.duration_since(start).saturating_sub(between_runs);
        Self { rows: groups.into_iter().flatten().collect(), total, between_runs, active_duration, axis_breaks }
    }
}

/// Returns a span's label, note and CSS class, or `None` if it has no row.
fn describe_span(span: &Span, turn_count: &mut u32) -> Option<(String, String, String)> {
    let (label, note, class) = match &span.detail {
        SpanDetail::Run(_) => return None,
        SpanDetail::ModelRequest(request) if matches!(request.result, Some(Err(_))) => {
            ("Model request".into(), "failed".into(), "failed")
        }
        SpanDetail::ModelRequest(_) => {
            *turn_count += 1;
            (format!("Model turn {turn_count}"), String::new(), "running")
        }
        SpanDetail::Call(call) => {
            let note = if call.outcome == Outcome::Ok { String::new() } else { call.outcome.to_words() };
            (call.tool.to_excerpt(), note, call.outcome.into())
        }
        SpanDetail::Review(review) => {
            let approvers: Vec<_> = review.verdicts.iter().map(|(name, _)| name.as_str()).collect();
            let class = if review.kind == ReviewKind::Doubt { "in_doubt" } else { "waiting" };
            (review.kind.to_sentence_case(), approvers.join(", "), class)
        }
        SpanDetail::Wait(WaitCause::Queue { .. }) => ("Queued".into(), String::new(), "queued"),
        SpanDetail::Wait(WaitCause::Suspended { reason, .. }) => ("Waiting".into(), reason.to_words(), "waiting"),
        SpanDetail::Wait(WaitCause::LeaseExpired(_)) => ("Worker lost".into(), String::new(), "failed"),
        SpanDetail::LateResult(_) => ("Late result".into(), String::new(), "ok"),
    };
    Some((label, note, class.into()))
}

impl Scale {
    /// Also returns the length of the union of `active_intervals`.
    fn new(start: Time, end: Time, mut active_intervals: Vec<(Time, Time)>) -> (Self, Duration) {
        active_intervals.sort();
        let mut gaps = Vec::new();
        let mut covered_until = start;
        for (from, to) in active_intervals.into_iter().chain([(end, end)]) {
            gaps.extend((from > covered_until).then_some((covered_until, from)));
            covered_until = covered_until.max(to);
        }
        let active_duration =
            end.duration_since(start).saturating_sub(gaps.iter().map(|(from, to)| to.duration_since(*from)).sum());
        let compressed_micros = (active_duration.as_micros() as f64 / 2.0).max(1000.0);
        gaps.retain(|(from, to)| (to.0 - from.0) as f64 > compressed_micros * 2.0);
        let mut scale = Self { start, compressed_gaps: gaps, compressed_micros, total_micros: 1.0 };
        scale.total_micros = scale.to_offset_micros(end).max(1.0);
        (scale, active_duration)
    }

    fn to_offset_micros(&self, time: Time) -> f64 {
        let removed_micros = |(from, to): &(Time, Time)| {
            (time.clamp(*from, *to).0 - from.0) as f64 * (1.0 - self.compressed_micros / (to.0 - from.0) as f64)
        };
        (time.0 - self.start.0) as f64 - self.compressed_gaps.iter().map(removed_micros).sum::<f64>()
    }

    fn to_percent(&self, time: Time) -> f64 {
        (100.0 * self.to_offset_micros(time) / self.total_micros).clamp(0.0, 100.0)
    }

    fn build_bar(&self, class: &str, start: Time, end: Time) -> WaterfallBar {
        /// In percent. Keeps a zero-length span visible.
        const MIN_WIDTH: f64 = 0.8;
        let x = self.to_percent(start).min(100.0 - MIN_WIDTH);
        WaterfallBar { class: class.into(), x, width: (self.to_percent(end) - x).max(MIN_WIDTH) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_wait_is_compressed() {
        let second = |seconds: i64| Time(seconds * 1_000_000);
        let active_intervals = vec![(second(3602), second(3604)), (second(0), second(2)), (second(1), second(2))];
        let (scale, active_duration) = Scale::new(second(0), second(3604), active_intervals);
        assert_eq!(active_duration, Duration::from_secs(4));
        assert_eq!(
            [0, 2, 1802, 3602, 3604].map(|seconds| scale.to_percent(second(seconds)).round()),
            [0.0, 33.0, 50.0, 67.0, 100.0]
        );
    }
}
