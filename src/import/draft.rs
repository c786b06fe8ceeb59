//! A policy in the making: what the kernel holds, beside what has been written down so far.

use std::collections::HashMap;

use super::queue::QueueDraft;
use crate::compile::scheduler;
use crate::matching::Case;
use crate::model::{Direction, Setting, Shape};
use crate::policy::{DEFAULT_PRIO, LinkLayer, ONLY_CLASS, Scheduler};

#[derive(Clone)]
pub struct PolicyDraft {
    /// More than one share a budget.
    pub interfaces: Vec<String>,
    pub link: Option<LinkLayer>,
    pub mark_mask: Option<u32>,
    pub nftables: bool,
    pub conntrack: bool,
    /// By name, as they are written.
    pub sets: Vec<(String, String)>,
    pub device: Vec<(Setting, u64)>,
    pub probes: Vec<String>,
    pub sections: Vec<SectionDraft>,
}

#[derive(Clone)]
pub struct SectionDraft {
    pub direction: Direction,
    pub is_ours: bool,
    /// Bit/s; zero with no shaper.
    pub rate: u64,
    pub scheduler: Scheduler,
    pub shaper: Option<QueueDraft>,
    /// The kernel's class for the whole link.
    pub link_shape: Option<Shape>,
    /// What tc made the quanta from.
    pub kernel_r2q: u64,
    pub classes: Vec<ClassDraft>,
    /// The default class's minor.
    pub default: u16,
    pub r2q: Option<u64>,
    pub burst: Option<String>,
    pub mirror: Option<Mirror>,
    pub via: Option<String>,
    pub queues: Option<String>,
    pub adapt: Option<String>,
    pub wash: bool,
    pub oversubscribe: bool,
}

/// What a mirrored downlink still says for itself.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Mirror {
    Rate,
    Scheduler,
    QueueDraft,
}

#[derive(Clone, Default)]
pub struct ClassDraft {
    pub minor: u16,
    pub name: String,
    /// Whether the name is someone's choice, not made from the minor.
    pub is_named: bool,
    pub separate: bool,
    pub unshaped: bool,
    /// Bit/s.
    pub rate: u64,
    /// What to write in place of `rate`: a percentage, or nothing.
    pub share: Option<Option<String>>,
    pub ceil: u64,
    pub prio: u8,
    pub shape: Option<Shape>,
    pub queue: Option<QueueDraft>,
    /// The mark that the policy must give it.
    pub mark: Option<u32>,
    pub cases: Vec<Case>,
    /// Something that chose it could not be read, and its packets would now get more.
    pub has_lost_match: bool,
    pub children: Vec<ClassDraft>,
    /// With these, the one child stands for every host.
    pub hosts: Option<Hosts>,
    /// The keys that have proved necessary.
    pub keys: Vec<(&'static str, String)>,
}

#[derive(Clone)]
pub struct Hosts {
    pub networks: Vec<ipnet::IpNet>,
    pub prefix: Option<u8>,
    pub count: u64,
}

impl SectionDraft {
    /// One class, with every default.
    pub fn plain(direction: Direction, rate: u64) -> Self {
        Self {
            direction,
            is_ours: false,
            rate,
            scheduler: Scheduler::Htb,
            shaper: None,
            link_shape: None,
            kernel_r2q: 0,
            classes: vec![ClassDraft {
                name: ONLY_CLASS.into(),
                rate,
                ceil: rate,
                prio: DEFAULT_PRIO,
                ..ClassDraft::default()
            }],
            default: 0,
            r2q: None,
            burst: None,
            mirror: None,
            via: None,
            queues: None,
            adapt: None,
            wash: false,
            oversubscribe: false,
        }
    }

    pub fn has_classes(&self) -> bool {
        scheduler::grammar(self.scheduler).has_classes() || self.classes.iter().any(|class| class.has("tin"))
    }

    /// In file order, parents before their children.
    pub fn all(&self) -> Vec<&ClassDraft> {
        self.classes.iter().flat_map(ClassDraft::with_descendants).collect()
    }

    pub fn leaves(&self) -> Vec<&ClassDraft> {
        self.all().into_iter().filter(|class| class.children.is_empty()).collect()
    }

    /// Parents before their children.
    pub fn for_each(&mut self, mut visit: impl FnMut(&mut ClassDraft)) {
        let mut waiting: Vec<&mut ClassDraft> = self.classes.iter_mut().rev().collect();
        while let Some(class) = waiting.pop() {
            visit(class);
            waiting.extend(class.children.iter_mut().rev());
        }
    }

    /// A copy, in which `refine` has been given each class with its namesake in `other`.
    pub fn refined_by(&self, other: &Self, refine: impl Fn(&mut ClassDraft, &ClassDraft)) -> Self {
        let namesakes = HashMap::<_, _>::from_iter(other.all().into_iter().map(|class| (&class.name, class)));
        let mut refined = self.clone();
        refined.for_each(|class| namesakes.get(&class.name).into_iter().for_each(|namesake| refine(class, namesake)));
        refined
    }
}

impl ClassDraft {
    pub fn with_descendants(&self) -> Vec<&Self> {
        std::iter::once(self).chain(self.children.iter().flat_map(Self::with_descendants)).collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.iter().any(|(name, _)| *name == key)
    }

    /// Whether the key is new.
    pub fn give(&mut self, key: &'static str, value: String) -> bool {
        let is_new = !self.has(key);
        self.keys.extend(is_new.then_some((key, value)));
        is_new
    }

    pub fn give_mark(&mut self, mark: u32) -> bool {
        self.give("mark", if mark < 1 << 16 { mark.to_string() } else { format!("{mark:#x}") })
    }
}
