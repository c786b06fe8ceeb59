//! Other rates for a policy that is otherwise the same.

use serde::{Deserialize, Serialize};

use super::class::{UnratedClass, Written};
use super::{At, ClassNames, ClassSpec, Policy, Section, rates};
use crate::diagnostic::{Code, Diagnostics};
use crate::model::Direction;
use crate::units::{Share, UnitError};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateChange {
    pub direction: Direction,
    /// `None` is the link, and a percentage is then of the policy's rate.
    pub class: Option<String>,
    pub rate: Option<Share>,
    pub ceil: Option<Share>,
    /// The link's rate of the moment, from `qosctl run`. It counts after all the others.
    #[serde(default)]
    pub is_adapted: bool,
}

impl RateChange {
    pub fn adapted(direction: Direction, bits: u64) -> Self {
        Self { direction, class: None, rate: Some(Share::Bits(bits)), ceil: None, is_adapted: true }
    }
}

impl Policy {
    /// As if the file had these rates. Each direction changes by itself, even under `mirror`.
    pub fn retune(&mut self, changes: &[RateChange], problems: &mut Diagnostics) {
        for direction in [Direction::Uplink, Direction::Downlink] {
            let own =
                Vec::from_iter(changes.iter().filter(|change| change.direction == direction && !change.is_adapted));
            let result = match self.sections.iter_mut().find(|section| section.direction == direction) {
                _ if own.is_empty() => Ok(()),
                Some(section) => retune(section, &own, problems),
                None => Err(UnitError::new(format!("the policy has no {direction}"), "name the other direction")),
            };
            if let Err(error) = result {
                problems.error(Code::BadValue, Default::default(), error.cause, error.fix);
            }
        }
    }
}

fn retune(section: &mut Section, changes: &[&RateChange], problems: &mut Diagnostics) -> Result<(), UnitError> {
    changes.iter().try_for_each(|change| check(section, change))?;
    let link = changes.iter().rev().filter(|change| change.class.is_none()).find_map(|change| change.rate);
    let (old_rate, new_rate) = (section.rate, link.map_or(section.rate, |share| share.of(section.rate)));
    if new_rate < rates::SLOWEST {
        return Err(UnitError::new("this rate would carry nothing", "write the link's rate"));
    }

    let mut drafts: Vec<UnratedClass> = Vec::new();
    for class in &section.classes {
        let top = std::iter::successors(Some(class), |class| Some(&section.classes[class.parent?])).last();
        let is_separate = top.is_some_and(|top| top.separate);
        // A mirrored class has the uplink's words, and its own figures.
        let written = |share: Option<Share>, bits: u64| match share {
            None => Written::Omitted,
            Some(_) if section.mirrored && (is_separate || class.from_table) => given(Share::Bits(bits)),
            Some(Share::Bits(_)) if section.mirrored => {
                let scaled = (u128::from(bits) * u128::from(new_rate) / u128::from(old_rate.max(1))) as u64;
                given(Share::Bits(scaled.max(bits.min(1))))
            }
            Some(share) => given(share),
        };
        let (rate, ceil) = (written(class.written[0], class.plan()[0]), written(class.written[1], class.plan()[1]));
        drafts.push(UnratedClass { class: ClassSpec { ceil_in_file: Some(class.ceil), ..class.clone() }, rate, ceil });
    }
    let names = ClassNames::new(section);
    for (change, name) in changes.iter().filter_map(|change| Some((change, change.class.as_ref()?))) {
        let draft = &mut drafts[names.find(name)?];
        if draft.class.unshaped {
            return Err(UnitError::new(format!("`{name}` is unshaped, and has no rate"), "name another class"));
        }
        (draft.rate, draft.ceil) = (change.rate.map_or(draft.rate, given), change.ceil.map_or(draft.ceil, given));
    }
    section.rate = new_rate;
    // A link that adapts begins at the rate that is set, and never goes above it.
    if let Some(At { value: adapt, .. }) = section.adapt.as_mut().filter(|_| link.is_some()) {
        (adapt.min, adapt.start, adapt.most) = (adapt.min.min(new_rate), new_rate, new_rate);
    }
    section.classes = rates::resolve(drafts, section, problems);
    Ok(())
}

fn given(value: Share) -> Written {
    Written::Given(At { value, span: Default::default() })
}

fn check(section: &Section, change: &RateChange) -> Result<(), UnitError> {
    let (grammar, scheduler) = (section.grammar, section.scheduler.name());
    let lacks = |what: &str, fix: &str| Err(UnitError::new(format!("`scheduler: {scheduler}` has no {what}"), fix));
    match (&change.class, change.ceil) {
        _ if !grammar.shapes => lacks("rate to set", "apply a policy with another scheduler"),
        (Some(_), _) if !grammar.has_classes() => lacks("classes", "set the link's rate"),
        (Some(_), Some(_)) if !grammar.class_keys.contains(&"ceil") => lacks("ceilings", "set `rate` alone"),
        (None, Some(_)) => Err(UnitError::new("the link has a `rate` and no `ceil`", "name a class with --class")),
        _ => Ok(()),
    }
}
