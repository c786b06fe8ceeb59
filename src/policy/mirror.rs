//! `mirror: true`: the uplink's classes, scaled to the downlink and turned around.

use std::collections::HashMap;
use std::rc::Rc;

use super::reader::{Fields, Reader};
use super::{At, Burst, ClassSpec, Match, Queue, Section};
use crate::diagnostic::Code;
use crate::matching::{Case, Field, Reach};
use crate::model::{FLOW_KEYS, Kind, Unit};

pub fn fill(downlink: &mut Section, uplink: &Section, fields: Fields, reader: &mut Reader) {
    if let Some(node) = fields.get("scheduler").filter(|_| downlink.scheduler != uplink.scheduler) {
        let message = format!("`mirror` copies the uplink's scheduler, which is {}", uplink.scheduler.name());
        reader.problems.error(Code::NoEffect, node.span, message, "remove `scheduler`, or remove `mirror`");
        return;
    }
    let scale = Scale { to: downlink.rate, from: uplink.rate };
    if !fields.has(downlink.scheduler.name()) {
        downlink.shaper = uplink.shaper.as_ref().map(|queue| scale.queue(queue));
    }
    downlink.burst = downlink.burst.or(scale.burst(uplink.burst));
    downlink.default = uplink.default;

    let mut queues: HashMap<*const Queue, Rc<Queue>> = HashMap::new();
    let mut scales: Vec<Scale> = Vec::new();
    for class in &uplink.classes {
        // A separate class takes nothing from the link, so the link's rate says nothing of it.
        let scale =
            class.parent.map_or(if class.separate { Scale { to: 1, from: 1 } } else { scale }, |parent| scales[parent]);
        scales.push(scale);
        let names_no_queue = uplink
            .queue
            .as_ref()
            .map_or(class.queue.span == Default::default(), |queue| Rc::ptr_eq(queue, &class.queue));
        let queue = match &downlink.queue {
            Some(queue) if names_no_queue => queue.clone(),
            _ => queues.entry(Rc::as_ptr(&class.queue)).or_insert_with(|| Rc::new(scale.queue(&class.queue))).clone(),
        };
        downlink.classes.push(ClassSpec {
            rate: scale.rate(class.rate),
            ceil: scale.rate(class.ceil),
            burst: scale.burst(class.burst),
            cburst: scale.burst(class.cburst),
            queue,
            matches: class.matches.iter().filter_map(|entry| turned(entry, class, reader)).collect(),
            ..class.clone()
        });
    }
    downlink.queue = downlink.queue.take().or(uplink.queue.clone());
}

fn turned(entry: &Match, class: &ClassSpec, reader: &mut Reader) -> Option<Match> {
    entry.cases.first()?;
    if let Some(key) = entry.cases.iter().find_map(|case| case.field_with(Reach::UplinkOnly)).map(Field::name) {
        let message = format!("`mirror` leaves this match of `{}` out: `{key}` cannot classify downloads", class.name);
        reader.problems.warn(
            Code::NotMirrored,
            entry.span,
            message,
            "write the downlink's classes out if they need a match of their own",
        );
        return None;
    }
    Some(Match {
        span: entry.span,
        text: format!("replies to {}", entry.text),
        cases: entry.cases.iter().map(Case::reversed).collect(),
    })
}

#[derive(Clone, Copy)]
struct Scale {
    to: u64,
    from: u64,
}

impl Scale {
    fn of(self, value: u64) -> u64 {
        match self {
            Self { to: 0, .. } | Self { from: 0, .. } => value,
            Self { to, from } => (u128::from(value) * u128::from(to) / u128::from(from)).try_into().unwrap_or(u64::MAX),
        }
    }

    /// Zero stays unknown.
    fn rate(self, bits: u64) -> u64 {
        if bits == 0 { 0 } else { self.of(bits).max(8) }
    }

    /// A size grows with the link, and never shrinks below the frames that it was chosen to hold.
    fn burst(self, burst: Option<At<Burst>>) -> Option<At<Burst>> {
        burst.map(|at| match at.value {
            Burst::Bytes(bytes) => At { value: Burst::Bytes(self.of(bytes).clamp(bytes, i32::MAX as u64)), ..at },
            Burst::Time(_) => at,
        })
    }

    fn queue(self, queue: &Queue) -> Queue {
        let mut queue = queue.clone();
        for param in queue.kind.map_or(&[][..], Kind::params) {
            let Some(given) = queue.given.get_mut(&param.knob).filter(|given| !param.is_off(given.value)) else {
                continue;
            };
            match param.unit {
                Unit::Rate => given.value = self.of(given.value).clamp(param.least, param.most),
                Unit::Choice(words) => given.value = opposite(words, given.value as usize) as u64,
                _ => {}
            }
        }
        queue.hash_keys = (0..FLOW_KEYS.len())
            .filter(|bit| queue.hash_keys >> bit & 1 == 1)
            .fold(0, |keys, bit| keys | 1 << opposite(&FLOW_KEYS, bit));
        queue
    }
}

/// The word that has `dst` for `src`, or the reverse; else the same word.
fn opposite(words: &[&str], index: usize) -> usize {
    let word = words[index];
    let turned = if word.contains("src") { word.replace("src", "dst") } else { word.replace("dst", "src") };
    words.iter().position(|word| *word == turned).unwrap_or(index)
}
