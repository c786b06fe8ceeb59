//! `Policy` + link facts + kernel features + earlier allocations → `State`. No I/O.

mod allocate;
mod burst;
mod carrier;
mod directory;
mod frames;
mod queue;
mod queues;
mod red;
mod rules;
pub mod scheduler;
mod steering;
pub mod upgrade;
mod wire;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;

pub use frames::split::is_hidden;
pub use queue::AUTO_KINDS;
pub use queues::ASSUMED_QUEUES;
pub use red::derive as derive_red;
pub use rules::firewall_kind;
pub use rules::{WG_QUICK_MARKS, most_rules};
pub use wire::Wire;

use crate::diagnostic::{Code, Diagnostics, Span};
use crate::model::names::{self, DOWNLINK_IFB_PREFIX, UPLINK_IFB_PREFIX};
use crate::model::{Device, Direction, Features, Handle, Ifb, Kind, Label, LinkFacts, State, Tree};
use crate::policy::{Policy, Section};
use allocate::Ids;
use carrier::Carrier;
use frames::split::{self, Split};

/// The machine that a policy is compiled for.
pub struct Target<'a> {
    pub features: &'a Features,
    /// The interfaces to compile for; one of a shared budget's may be absent.
    pub links: &'a BTreeMap<String, LinkFacts>,
}

/// Raise it when a policy compiles to other rules than before, so that those of an earlier release
/// are not taken for hand edits.
pub const RULE_DESIGN: u32 = 2;

#[derive(Clone, Debug, Default)]
pub struct Compiled {
    pub state: State,
    pub trees: Vec<Tree>,
    pub marking: Marking,
}

/// Where other software can meet qosctl's bits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Marking {
    /// In the marks of packets that have passed its rules in POSTROUTING.
    pub uploads: bool,
    pub connections: bool,
    /// In the marks of connections that have no other.
    pub unmarked_connections: bool,
}

impl Compiled {
    /// The same for two texts that install the same, within one release.
    pub fn digest(&self) -> u64 {
        foldhash::quality::FixedState::default().hash_one(&self.state)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    /// With no firewall, which rates do not touch.
    Devices,
}

/// One section, on its way to a qdisc tree.
struct Context<'a> {
    section: &'a Section,
    features: &'a Features,
    wire: Wire,
    /// `None` where the interfaces' differ.
    link_header: Option<u32>,
    mask: u32,
    named_marks: &'a BTreeSet<u32>,
    carrier: Carrier,
    split: Split,
    /// The device that holds the tree.
    device: String,
    /// One for each transmit queue under `queues`, but cake_mq is a single one.
    shapers: u8,
    /// One for each of the section's classes.
    ids: Vec<Ids>,
}

/// Compiles the copy of `policy` for `group`, which is one of `Policy::groups`.
///
/// Classes keep the ids and marks that they have in `earlier`. The result is of no use if
/// `problems` holds an error.
pub fn compile(
    policy: &Policy,
    group: &[String],
    target: &Target,
    earlier: &[Tree],
    extent: Extent,
    problems: &mut Diagnostics,
) -> Compiled {
    let present: Vec<(&String, &LinkFacts)> =
        group.iter().filter_map(|name| Some((name, target.links.get(name)?))).collect();
    let wire = Wire::new(policy, &present, problems);
    let (group_name, usual) = (group.join(","), LinkFacts::default());
    let named_marks: BTreeSet<u32> = policy
        .sections
        .iter()
        .flat_map(|section| &section.classes)
        .filter_map(|class| Some(class.mark?.value))
        .collect();

    let mut compiled = Compiled::default();
    for (name, _) in &present {
        let settings = policy.device.iter().map(|(setting, value)| (*setting, value.value)).collect();
        compiled.state.devices.insert(name.to_string(), Device { settings, ..Device::default() });
    }
    let (mut contexts, sees_frames) = (Vec::new(), rules::can_see_frames(policy, target.features));
    for section in &policy.sections {
        let ifb = match section.direction {
            Direction::Uplink if group.len() == 1 => None,
            Direction::Uplink => Some(format!("{UPLINK_IFB_PREFIX}{}", names::tag(&group_name))),
            Direction::Downlink if section.via.is_some() => None,
            Direction::Downlink => Some(format!("{DOWNLINK_IFB_PREFIX}{}", names::tag(&group_name))),
        };
        let earlier = earlier.iter().find(|tree| tree.direction == section.direction);
        let via = section.via.as_ref().map(|via| (&via.value, target.links.get(&via.value).unwrap_or(&usual)));
        let exits = via.map_or(present.clone(), |via| vec![via]);
        let facts = Vec::from_iter(exits.iter().map(|(_, link)| *link));
        let device = ifb.clone().or(via.map(|(name, _)| name.clone())).unwrap_or(group_name.clone());
        let mut carrier = Carrier::of(policy, section, &facts, target.features, problems);
        let shapers =
            if section.shaper.is_some() { 1 } else { queues::count(section, &device, target.features, problems) };
        if shapers > 1 {
            carrier = queues::check_carrier(section, carrier, sees_frames, problems);
        }
        if carrier.uses_marks() {
            policy.check_room_for_marks(section, named_marks.len(), problems);
        }
        compiled.marking.uploads |= !section.is_redirected() && carrier.mark;
        compiled.marking.connections |= section.is_redirected() && carrier.mark;
        compiled.marking.unmarked_connections |= carrier.noted;
        let mut context = Context {
            link_header: facts.iter().all(|link| link.header == wire.header).then_some(wire.header),
            named_marks: &named_marks,
            split: Split::default(),
            carrier,
            section,
            features: target.features,
            wire: via.map_or(wire, |(_, link)| wire.on(link)),
            mask: policy.mark_mask,
            device,
            shapers,
            ids: allocate::ids(section, carrier, shapers, policy.mark_mask, &named_marks, earlier),
        };
        if section.is_redirected() && section.classifies() {
            // Such connections look unknown, so their frames must not be asked.
            context.carrier.frames &= !carrier.mark || context.default_mark() != 0;
            if carrier.mark || !target.features.bpf {
                context.split = split::of(&context, problems);
            }
        }
        let device = compiled.state.devices.entry(context.device.clone()).or_default();
        device.root = Some(context.build_tree(problems));
        context.steer(device, problems);
        if ifb.is_some() {
            device.ifb = Some(Ifb { up: true });
            for (name, _) in &present {
                steering::redirect(
                    name,
                    compiled.state.devices.entry(name.to_string()).or_default(),
                    &context,
                    problems,
                );
            }
        }
        compiled.trees.push(context.labels(&group_name));
        contexts.push(context);
    }
    let via = policy.via().map(|name| (name, target.links.get(name).unwrap_or(&usual)));
    if extent == Extent::Whole {
        compiled.state.firewall = rules::build(policy, &present, via, &contexts, target.features, problems);
        for context in contexts.iter().filter(|context| context.carrier.directory) {
            compiled.state.directories.extend(directory::build(context, &present, sees_frames));
        }
    }
    let sets = compiled.state.firewall.values().flat_map(|ruleset| &ruleset.sets).filter(|(_, set)| set.is_open);
    let sets = BTreeSet::from_iter(sets.map(|(name, _)| name.clone()));
    if let Some(tree) = compiled.trees.first_mut() {
        tree.sets.extend(sets);
        tree.set_summaries.extend(policy.sets.0.iter().map(|(id, set)| (id.name(), set.summary())));
        tree.cgroups.extend(policy.cgroups.keys().map(|cgroup| cgroup.path()));
    }
    // Its rules wait for it.
    compiled.state.devices.retain(|name, _| Some(name) != policy.via() || target.links.contains_key(name));
    compiled
}

/// What compiling some policies may ask of the kernel; only that is probed for.
#[derive(Default)]
pub struct Needs {
    pub kinds: BTreeSet<Kind>,
    pub auto: bool,
    pub classifies: bool,
    pub fw: bool,
    pub u32: bool,
    pub flow: bool,
    pub mirred: bool,
    pub mark_restore: bool,
    pub basic: bool,
    pub bpf: bool,
    pub directory: bool,
    pub steerer: bool,
    pub cake_mq: bool,
    /// The devices that have `queues`.
    pub transmitters: BTreeSet<String>,
}

impl Needs {
    pub fn of<'a>(policies: impl IntoIterator<Item = &'a Policy>) -> Self {
        let mut needs = Self::default();
        for policy in policies {
            needs.kinds.extend(policy.shared.then_some(Kind::Htb));
            for section in &policy.sections {
                let is_downlink = section.is_redirected();
                let design = scheduler::design(section.scheduler);
                needs.kinds.extend(design.kinds);
                needs.classifies |= section.sorts_packets();
                needs.directory |= section.has_subscribers();
                needs.bpf |= is_downlink && section.sorts_packets();
                needs.fw |= section.sorts_packets() && (is_downlink || carrier::has_bands(section));
                needs.basic |= is_downlink || section.has_tins();
                needs.mirred |= is_downlink || policy.shared;
                needs.u32 |= needs.mirred || design.needs_catch_all;
                needs.mark_restore |= is_downlink && (section.classifies() || steering::tin_mask(section) != 0);
                if section.queues.is_some() {
                    let devices = section.via.as_ref().map_or(&policy.interfaces[..], std::slice::from_ref);
                    needs.transmitters.extend(devices.iter().map(|name| name.value.clone()));
                    needs.cake_mq |= section.shaper.is_some();
                    needs.steerer |= section.shaper.is_none();
                }
                for (_, class) in section.leaves() {
                    needs.kinds.extend(class.queue.kind);
                    needs.auto |= class.queue.kind.is_none();
                    needs.flow |= class.queue.hash_keys != 0;
                }
            }
        }
        needs
    }
}

impl Context<'_> {
    fn report_missing(&self, what: &str, module: &str, span: Span, problems: &mut Diagnostics) {
        let fix = self.features.distribution.load(&[module]) + ", or boot a kernel that has it";
        problems.error(Code::KernelLacks, span, format!("this kernel has no {what}"), fix);
    }

    fn require(&self, kind: Kind, span: Span, problems: &mut Diagnostics) {
        if self.features.missing_qdiscs.contains(&kind) {
            self.report_missing(&format!("{} qdisc", kind.name()), &format!("sch_{}", kind.name()), span, problems);
        }
    }

    /// What a rule or a filter names to send a packet to the class.
    fn classid(&self, class: usize) -> Handle {
        let Ids { minor, queue, .. } = self.ids[class];
        let minor = self.section.classes[class].tin.map_or(minor, |tin| tin as u16);
        Handle::new(names::queue_handle(self.handle(), queue), minor)
    }

    /// For a packet that matches nothing. Zero where there is none, or it would pass for the user's.
    fn default_mark(&self) -> u32 {
        let default = self.section.default;
        self.ids[default].mark.filter(|_| self.section.classes[default].takes_marked.is_none()).unwrap_or(0)
    }

    /// A policy's rate in the kernel's bytes per second.
    fn byte_rate(&self, bits: u64) -> u64 {
        (self.wire.payload_rate(bits) / 8).max(1)
    }

    fn labels(&self, interface: &str) -> Tree {
        let section = self.section;
        let label = |(index, class): (usize, &crate::policy::ClassSpec)| Label {
            name: class.name.clone(),
            parent: class.parent.map(|parent| section.classes[parent].name.clone()),
            minor: self.ids[index].minor,
            queue: self.ids[index].queue,
            mark: self.ids[index].mark,
            leaf: class.leaf,
            separate: class.separate,
            default: index == section.default,
            rate: if class.unshaped { 0 } else { class.rate },
            ceil: if class.unshaped { 0 } else { class.ceil },
            asked: class.asked,
            tin: class.tin,
            dscp: section.dscp_of(index).filter(|dscp| class.leaf && (*dscp != 0 || !section.wash)),
            matches: class.matches.iter().map(|entry| entry.text.clone()).collect(),
        };
        Tree {
            interface: interface.into(),
            direction: section.direction,
            device: self.device.clone(),
            handle: self.handle(),
            queues: if self.shapers > 1 { self.shapers } else { 0 },
            rate: section.rate,
            adapt: section.adapt.as_ref().map(|adapt| adapt.value.clone()),
            sets: Vec::new(),
            cgroups: Vec::new(),
            set_summaries: BTreeMap::new(),
            wash: section.wash,
            counts_unclassified: steering::counts_unclassified(self),
            classes: section.classes.iter().enumerate().map(label).collect(),
        }
    }
}
