//! Compiles the draft, and adds to it what comes out differently from the kernel. So no default,
//! and no rule of `check`, is known here a second time.

use std::collections::{BTreeMap, HashMap};

use super::draft::{ClassDraft, Mirror, PolicyDraft, SectionDraft};
use super::{Live, Notes, leftovers, yaml};
use crate::compile::Compiled;
use crate::diagnostic::{Lines, Severity};
use crate::engine::Transition;
use crate::model::names::LINK_MINOR;
use crate::model::{Curve, Features, HtbClass, Label, Qdisc, Shape, Tree};
use crate::plan::Scope;
use crate::policy::{DEFAULT_MARK_MASK, Scheduler};
use crate::source::{Input, Source};
use crate::units;

/// tc rounds a burst to whole microseconds.
const TC_SLACK_TICKS: u32 = 17;

fn compile(text: &str, features: &Features, live: &Live, earlier: &[Tree]) -> (Input, Compiled) {
    let mut input = Input::new(Source::new("", text));
    let compiled = input.compile(features, live.links, earlier);
    (input, compiled)
}

/// The draft with the shortest text found that compiles to what the kernel holds.
pub fn finish(mut draft: PolicyDraft, live: &Live, notes: &mut Notes) -> PolicyDraft {
    draft.mark_mask = draft.mark_mask.filter(|mask| *mask != DEFAULT_MARK_MASK);
    draft.sections.iter_mut().for_each(leftovers::recognise);
    let mut best = Fitted::of(draft.clone(), live);
    for index in 0..draft.sections.len() {
        for choices in [bursts, r2qs] {
            for section in choices(&draft.sections[index], &best.draft.sections[index], !best.misfits.is_empty()) {
                let mut trial = draft.clone();
                trial.sections[index] = section;
                let fitted = Fitted::of(trial.clone(), live);
                if fitted.cost() < best.cost() {
                    (best, draft) = (fitted, trial);
                }
            }
        }
    }
    let Fitted { mut draft, misfits } = best;
    drop_implied_mask(&mut draft, live);
    if !draft.sections.iter().all(|section| section.is_ours) {
        misfits.iter().for_each(|misfit| notes.add(misfit));
        return draft;
    }

    let by_text = BTreeMap::from_iter(with_mirrors(&draft).map(|draft| (yaml::render(&draft), draft)));
    let weighed = by_text.into_iter().map(|(text, draft)| ((steps_from_live(&text, live), text.len()), draft));
    let Some(((steps, _), draft)) = weighed.min_by_key(|(weight, _)| *weight) else { return draft };
    if steps > 0 {
        misfits.iter().for_each(|misfit| notes.add(misfit));
        notes.add("this is not quite what the kernel holds; `qosctl diff` on it shows what applying it would change");
    }
    draft
}

/// Puts each error that `check` would report above its line.
pub fn with_refusals(text: &str, live: &Live, notes: &mut Notes) -> String {
    let (lines, mut comments) = (Lines::new(text), HashMap::<usize, Vec<String>>::new());
    let found = compile(text, &Features::default(), live, &[]).0.problems.into_sorted();
    for error in found.into_iter().filter(|found| found.severity == Severity::Error) {
        let remark = format!("`check` refuses this ({}): {}; {}", error.code, error.message, error.fix);
        notes.add(&remark);
        comments.entry(lines.number(error.span)).or_default().push(remark);
    }
    let annotated = text.lines().zip(1..).map(|(line, number)| {
        let indent = &line[..line.len() - line.trim_start().len()];
        let remarks = comments.remove(&number).unwrap_or_default();
        remarks.iter().map(|remark| yaml::comment(indent, &format!("FIXME: {remark}"))).collect::<String>()
            + line
            + "\n"
    });
    annotated.collect()
}

fn steps_from_live(text: &str, live: &Live) -> usize {
    let (input, compiled) = compile(text, live.features, live, live.labels);
    if !input.is_valid() {
        return usize::MAX;
    }
    Transition::new(Scope::of(input.devices()), live.state, compiled.state).plan.steps.len()
}

fn with_mirrors(draft: &PolicyDraft) -> impl Iterator<Item = PolicyDraft> {
    let mirrors = [Mirror::Rate, Mirror::Scheduler, Mirror::QueueDraft].into_iter().filter_map(|mirror| {
        let [uplink, downlink] = &draft.sections[..] else { return None };
        let names = |section: &SectionDraft| {
            let mut names: Vec<String> = section.all().iter().map(|class| class.name.clone()).collect();
            names.sort();
            names
        };
        (uplink.all().len() > 1 && names(uplink) == names(downlink)).then(|| PolicyDraft {
            sections: vec![uplink.clone(), SectionDraft { mirror: Some(mirror), ..downlink.clone() }],
            ..draft.clone()
        })
    });
    let also = |refine: fn(&SectionDraft, &SectionDraft) -> SectionDraft| {
        move |mirrored: PolicyDraft| {
            let mut other = mirrored.clone();
            other.sections[0] = refine(&mirrored.sections[0], &mirrored.sections[1]);
            [mirrored, other]
        }
    };
    mirrors.flat_map(also(super::down::with_downs)).flat_map(also(with_timed_bursts)).chain([draft.clone()])
}

/// A burst given as a time may be rounded on the uplink, or hidden by the least size, and show only in its mirror.
fn with_timed_bursts(uplink: &SectionDraft, downlink: &SectionDraft) -> SectionDraft {
    uplink.refined_by(downlink, |up, down| {
        let Some((sent, received)) = htb(up.shape).zip(htb(down.shape)) else { return };
        for ((key, own), (_, mirrored)) in buckets(sent).into_iter().zip(buckets(received)) {
            let micros = burst_micros(mirrored.0, mirrored.1);
            let fits = |(ticks, rate)| units::ticks_to_send(units::bytes_in(micros, rate * 8), rate) == ticks;
            if down.has(key) && fits(mirrored) && (fits(own) || !up.has(key)) {
                up.keys.retain(|(name, _)| *name != key);
                up.give(key, units::time_literal(micros));
            }
        }
    })
}

fn drop_implied_mask(draft: &mut PolicyDraft, live: &Live) {
    let Some(mask) = draft.mark_mask.take() else { return };
    let policy = compile(&yaml::render(draft), live.features, live, &[]).0.policy;
    draft.mark_mask = policy.is_none_or(|policy| policy.mark_mask != mask).then_some(mask);
}

fn htb(shape: Option<Shape>) -> Option<HtbClass> {
    if let Some(Shape::Htb(class)) = shape { Some(class) } else { None }
}

/// Each key, with its ticks and the rate that they are of.
fn buckets(class: HtbClass) -> [(&'static str, (u32, u64)); 2] {
    [("burst", (class.burst_ticks, class.rate)), ("cburst", (class.cburst_ticks, class.ceil))]
}

/// The section with each `burst` that might spare its classes theirs.
fn bursts(section: &SectionDraft, fitted: &SectionDraft, has_misfits: bool) -> Vec<SectionDraft> {
    let is_worth_trying = has_misfits || fitted.all().iter().any(|class| class.has("burst") || class.has("cburst"));
    let fastest = section.all().into_iter().max_by_key(|class| class.rate).and_then(|class| class.shape);
    let mut spellings = Vec::new();
    for class in [section.link_shape, fastest].into_iter().filter_map(htb).filter(|_| is_worth_trying) {
        spellings.push(burst_size(class.burst_ticks, class.rate, slack(section)));
        spellings.push(units::time_literal(burst_micros(class.burst_ticks, class.rate)));
    }
    spellings.sort();
    spellings.dedup();
    spellings.into_iter().map(|burst| SectionDraft { burst: Some(burst), ..section.clone() }).collect()
}

/// The section with each `r2q` that might spare its classes a `quantum`.
fn r2qs(section: &SectionDraft, fitted: &SectionDraft, has_misfits: bool) -> Vec<SectionDraft> {
    if section.scheduler != Scheduler::Htb || !(has_misfits || fitted.all().iter().any(|class| class.has("quantum"))) {
        return Vec::new();
    }
    let guaranteed = || section.leaves().into_iter().filter(|class| class.rate > 0);
    let leaves = || guaranteed().filter_map(|class| Some((class.rate / 8, htb(class.shape)?.quantum)));
    let ratio = |(rate, quantum): (u64, u32)| (rate as f64 / f64::from(quantum.max(1))).round() as u64;
    // The kernel does not keep qosctl's r2q, but most leaves that are within the bounds show it.
    let mut ratios: Vec<u64> = leaves().map(ratio).collect();
    ratios.sort();
    let usual = ratios.chunk_by(|a, b| a == b).max_by_key(|alike| alike.len()).map(|alike| alike[0]);
    let mut values: Vec<u64> = match section.is_ours {
        true => [usual, leaves().min().map(ratio), leaves().max().map(ratio)].into_iter().flatten().collect(),
        false => vec![section.kernel_r2q],
    };
    values.sort();
    values.dedup();
    values.into_iter().filter(|r2q| *r2q > 0).map(|r2q| SectionDraft { r2q: Some(r2q), ..section.clone() }).collect()
}

fn slack(section: &SectionDraft) -> u32 {
    if section.is_ours { 0 } else { TC_SLACK_TICKS }
}

/// What a person would have written, of the values from `least` to `most`.
fn roundest(least: u64, most: u64, unit: u64) -> u64 {
    [unit, 100, 10]
        .into_iter()
        .map(|step| most - most % step)
        .find(|value| *value >= least.max(1))
        .unwrap_or(most.max(1))
}

fn burst_size(ticks: u32, rate: u64, slack: u32) -> String {
    let most_within = |ticks: u32| {
        let bytes = units::bytes_in_ticks(ticks, rate);
        bytes - u64::from(bytes > 0 && units::ticks_to_send(bytes, rate) > ticks)
    };
    let least = most_within(ticks.saturating_sub(slack + 1)) + 1;
    units::size_literal(roundest(least, most_within(ticks.saturating_add(slack)), 1024))
}

fn burst_micros(ticks: u32, rate: u64) -> u64 {
    // A time becomes whole bytes, rounded up.
    let micros = u64::from(ticks) * 64 / 1000;
    roundest(micros.saturating_sub(1_000_000 / rate.max(1)), micros, 1000)
}

struct Fitted {
    draft: PolicyDraft,
    /// What no key could put right.
    misfits: Vec<String>,
}

impl Fitted {
    /// Each round only adds keys, so it ends.
    fn of(mut draft: PolicyDraft, live: &Live) -> Self {
        loop {
            let compiled = compile(&yaml::render(&draft), live.features, live, &[]).1;
            let mut round = Round::default();
            for section in &mut draft.sections {
                let tree = compiled.trees.iter().find(|tree| tree.direction == section.direction);
                if let Some((tree, root)) = tree.and_then(|tree| Some((tree, tree.root(&compiled.state)?))) {
                    round.section(section, tree, &root.with_queues_joined());
                }
            }
            if !round.has_added {
                return Self { draft, misfits: round.misfits };
            }
        }
    }

    fn cost(&self) -> (usize, usize) {
        (self.misfits.len(), yaml::render(&self.draft).len())
    }
}

#[derive(Default)]
struct Round {
    has_added: bool,
    misfits: Vec<String>,
    slack: u32,
}

impl Round {
    fn section(&mut self, section: &mut SectionDraft, tree: &Tree, root: &Qdisc) {
        let (qdisc, direction, scheduler) = (super::tree::scheduler(root), section.direction, section.scheduler);
        self.slack = slack(section);
        if let Some(shaper) = &mut section.shaper {
            self.queue(shaper, root, &format!("{direction}: the shaper"));
        }
        if let Some((live, compiled)) = section.link_shape.zip(qdisc.classes.get(&LINK_MINOR)) {
            let misfits = self.shape_misfits(&live, &compiled.shape, false);
            let told =
                misfits.iter().map(|(key, value)| format!("{direction}: the link's {key} of {value} is not kept"));
            self.misfits.extend(told);
        }

        let labels: HashMap<&str, &Label> = tree.classes.iter().map(|label| (label.name.as_str(), label)).collect();
        let mut host = None;
        section.for_each(|class| {
            let is_host = host == Some(class.minor);
            host = class.hosts.as_ref().and(class.children.first()).map(|host| host.minor);
            let only = tree.classes.first().filter(|_| tree.classes.len() == 1);
            let Some(label) = only.or(labels.get(class.name.as_str()).copied()) else { return };
            let what = format!("{direction}: `{}`", class.name);
            let queue = match scheduler {
                Scheduler::None => Some(root),
                Scheduler::Tbf => root.children.values().next(),
                _ => qdisc.children.get(&label.minor),
            };
            if let Some((own, compiled)) = class.queue.as_mut().zip(queue) {
                self.queue(own, compiled, &what);
            }
            if let Some(compiled) = qdisc.classes.get(&label.minor) {
                self.class(class, &compiled.shape, is_host, &what);
            }
            if let Some(mark) = class.mark.filter(|mark| !is_host && label.mark != Some(*mark)) {
                self.has_added |= class.give_mark(mark);
            }
        });
    }

    fn queue(&mut self, queue: &mut super::queue::QueueDraft, compiled: &Qdisc, what: &str) {
        if compiled.discipline.kind != queue.live.kind {
            return;
        }
        self.has_added |= queue.approach(&compiled.discipline);
        for param in queue.misfits(&compiled.discipline) {
            let (kind, value) = (queue.live.name(), param.show(queue.live.get(param.knob)));
            self.misfits.push(format!("{what} had a {kind} with {} {value}, which is not kept", param.knob));
        }
    }

    fn class(&mut self, class: &mut ClassDraft, compiled: &Shape, is_host: bool, what: &str) {
        let Some(live) = class.shape else { return };
        for (key, value) in self.shape_misfits(&live, compiled, class.children.is_empty()) {
            self.misfits.push(format!("{what} had a {key} of {value}, which is not kept"));
            if !is_host && matches!(live, Shape::Htb(_)) {
                self.has_added |= class.give(key, value);
            }
        }
    }

    /// Each thing that differs, with its live value. HTB's are a policy's keys.
    fn shape_misfits(&self, live: &Shape, compiled: &Shape, is_leaf: bool) -> Vec<(&'static str, String)> {
        let mut misfits = Vec::new();
        match (*live, *compiled) {
            (Shape::Htb(live), Shape::Htb(compiled)) => {
                for ((key, (ticks, rate)), (_, (compiled_ticks, _))) in buckets(live).into_iter().zip(buckets(compiled))
                {
                    if ticks.abs_diff(compiled_ticks) > self.slack {
                        misfits.push((key, burst_size(ticks, rate, self.slack)));
                    }
                }
                if is_leaf && live.quantum.abs_diff(compiled.quantum) > self.slack.min(1) {
                    misfits.push(("quantum", live.quantum.to_string()));
                }
            }
            (
                Shape::Hfsc { real_time, link_share, upper_limit },
                Shape::Hfsc { real_time: new_real_time, link_share: new_share, upper_limit: new_limit },
            ) => {
                let curves = [
                    ("real-time curve", real_time, new_real_time),
                    ("link-share curve", link_share, new_share),
                    ("upper limit", upper_limit, new_limit),
                ];
                let straightened = |curve: Curve| if curve.d == 0 { Curve { m1: 0, ..curve } } else { curve };
                for (name, live, compiled) in curves {
                    let lost = live.map(straightened).filter(|live| Some(*live) != compiled);
                    misfits.extend(lost.map(|curve| (name, show_curve(curve))));
                }
            }
            _ => {}
        }
        misfits
    }
}

fn show_curve(curve: Curve) -> String {
    let rate = |bytes: u32| units::rate(u64::from(bytes) * 8);
    match curve.d {
        0 => rate(curve.m2),
        micros => format!("{} for {}, then {}", rate(curve.m1), units::time(micros.into()), rate(curve.m2)),
    }
}
