//! What `qosctl run` says of a direction that adapts.

use anstyle::Style;
use serde::Serialize;

use super::{Status, seconds};
use crate::adapt::Motive;
use crate::journal::Pulse;
use crate::model::Tree;
use crate::report::{RED, YELLOW};
use crate::units;

#[derive(Serialize)]
pub struct AdaptJson<'a> {
    pub running: bool,
    pub min_bits_per_second: u64,
    start_bits_per_second: u64,
    pub max_bits_per_second: u64,
    pub delay_seconds: Option<f64>,
    pub tolerated_delay_seconds: Option<f64>,
    pub reason: Option<Motive>,
    pub seconds_since_change: Option<f64>,
    pub probes: usize,
    pub probes_answering: Option<usize>,
    pub problem: Option<&'a str>,
}

impl Status<'_> {
    fn pulse(&self, tree: &Tree) -> Option<&Pulse> {
        self.pulses.iter().find(|pulse| pulse.is_for(tree))
    }

    pub(super) fn adapt(&self, tree: &Tree) -> Option<AdaptJson<'_>> {
        let (adapt, pulse) = (tree.adapt.as_ref()?, self.pulse(tree));
        Some(AdaptJson {
            running: pulse.is_some(),
            min_bits_per_second: adapt.min,
            start_bits_per_second: adapt.start,
            max_bits_per_second: adapt.most,
            delay_seconds: pulse.and_then(|pulse| pulse.delay).map(seconds),
            tolerated_delay_seconds: pulse.and_then(|pulse| pulse.tolerance).map(seconds),
            reason: pulse.map(|pulse| pulse.motive),
            seconds_since_change: pulse.map(|pulse| seconds(pulse.at.saturating_sub(pulse.changed_at) * 1000)),
            probes: adapt.probes.len(),
            probes_answering: pulse.map(|pulse| pulse.answering),
            problem: pulse.and_then(|pulse| pulse.trouble.as_deref()),
        })
    }

    pub(super) fn adapt_remark(&self, tree: &Tree) -> Option<(Style, String)> {
        let (adapt, rate) = (tree.adapt.as_ref()?, units::rate_estimate(tree.rate));
        let link = format!("{} {}", tree.interface, tree.direction);
        let Some(pulse) = self.pulse(tree) else {
            return Some((YELLOW, format!("{link} stays at {rate}: nothing adapts it until `qosctl run` is started.")));
        };
        if let Some(trouble) = &pulse.trouble {
            return Some((RED, format!("{link} is held at {rate}: {trouble}.")));
        }
        let (min, most) = (units::rate(adapt.min), units::rate(adapt.most));
        let millis = |micros: Option<u64>| micros.map_or("?".into(), |micros| (micros / 1000).to_string());
        let (delay, tolerance) = (millis(pulse.delay), millis(pulse.tolerance));
        let text = format!(
            "{link} is at {rate} of {min} to {most} for {} s, since {}. The line queues {delay} ms of {tolerance} \
             tolerated; {} of {} probes answer.",
            pulse.at.saturating_sub(pulse.changed_at) / 1000,
            pulse.motive.story(),
            pulse.answering,
            adapt.probes.len()
        );
        Some((Style::new(), text))
    }
}
