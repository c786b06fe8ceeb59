//! A live set-up as a policy. No I/O: the caller reads the kernel.
//!
//! `tree` drafts the classes. `own` reads their matches back from qosctl's rules; `foreign` works
//! them out from anyone else's, and `accounts` quotes the rules that it does not. `fit` then compiles
//! the draft, and writes down only the values that come out differently from the kernel's.

mod accounts;
mod adapt;
mod chains;
mod decisions;
mod down;
mod draft;
mod dscps;
mod entries;
mod filters;
mod fit;
mod foreign;
mod hosts;
mod leftovers;
mod link;
mod mangle;
mod notes;
mod order;
mod oversold;
mod own;
mod queue;
mod sets;
mod tree;
mod u32;
mod yaml;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

pub use adapt::at_full_rates;
pub use sets::to_read as sets_to_read;

use crate::matching::{Field, interfaces};
use crate::model::names::Slot;
use crate::model::{
    Action, Device, Direction, Features, Filter, LinkFacts, Qdisc, Setting, State, Survey, Table, Tree, names,
};
use crate::policy::Policy;
use draft::{PolicyDraft, SectionDraft};
use notes::{Aim, Notes};

/// All that an import goes by.
pub struct Live<'a> {
    pub interface: &'a str,
    /// With the interface, and each device that it redirects to, read in full.
    pub state: &'a State,
    pub links: &'a BTreeMap<String, LinkFacts>,
    pub features: &'a Features,
    pub firewall: &'a Survey,
    /// The journal's, for the names and the order of classes.
    pub labels: &'a [Tree],
    /// The journal's, for the matches that rules do not hold whole.
    pub recorded: Option<&'a Policy>,
    /// The device's settings that someone chose.
    pub settings: BTreeSet<Setting>,
    /// The root qdiscs of the machine's devices.
    pub roots: &'a State,
}

pub struct Imported {
    /// `None` where there is nothing that a policy could describe.
    pub policy: Option<String>,
    /// What the policy does not carry over as it is. Each is a comment in it too.
    pub notes: Vec<String>,
}

/// Where one direction is shaped.
struct Place<'a> {
    direction: Direction,
    device: &'a str,
    /// With our mq's shapers as one.
    root: Cow<'a, Qdisc>,
    /// How many those are.
    queues: Option<usize>,
    /// The filter that brings packets to an ifb.
    redirect: Option<&'a Filter>,
    is_ours: bool,
}

pub fn import(live: &Live) -> Imported {
    let mut notes = Notes::default();
    let no_device = Device::default();
    let device = live.state.devices.get(live.interface).unwrap_or(&no_device);
    let places: Vec<Place> = uplink(live, device).into_iter().chain(downlink(live, device)).collect();
    let facts = live.links.get(live.interface).cloned().unwrap_or_default();

    let interfaces = sharers(live, &places, &mut notes);
    let mut draft = PolicyDraft {
        interfaces,
        link: link::of(&places, &facts, &mut notes),
        nftables: false,
        conntrack: true,
        sets: Vec::new(),
        probes: Vec::new(),
        mark_mask: None,
        device: device.settings.clone().into_iter().filter(|(setting, _)| live.settings.contains(setting)).collect(),
        sections: Vec::new(),
    };
    for place in &places {
        let wire =
            crate::compile::Wire { link: draft.link, mtu: facts.mtu, device_mtu: facts.mtu, header: facts.header };
        let Some(mut section) = tree::read(place, live, wire, &mut notes) else { continue };
        section.via = (place.direction == Direction::Downlink && place.redirect.is_none()).then(|| place.device.into());
        let unread = live.firewall.failures.iter().chain(&live.firewall.unlisted).filter(|_| section.has_classes());
        unread.for_each(|failure| notes.add(format!("rules may be missing: {failure}")));
        if place.is_ours {
            draft.mark_mask = own::classify(&mut section, place, live, &mut notes).or(draft.mark_mask);
            draft.nftables = own::has_rules(live, Table::Nft);
            draft.conntrack = live.recorded.is_none_or(|policy| policy.conntrack);
        } else {
            foreign::classify(&mut section, place, live, &mut notes);
        }
        draft.sections.push(section);
    }
    own::add_dscps_and_sets(&mut draft, live, &mut notes);
    other_ingress_filters(device, &places, &mut draft, &mut notes);
    if draft.sections.iter().any(|section| !section.is_ours) {
        sets::add(&mut draft, live, &mut notes);
        let carried = dscps::add(&mut draft, live, &mut notes);
        accounts::note_dscps_and_rates(live, &carried, &mut notes);
        if draft.sections.iter().all(|section| section.direction == Direction::Uplink) {
            note_other_shapers(live, &mut notes);
        }
    }
    if draft.sections.is_empty() {
        return Imported { policy: None, notes: notes.list };
    }

    let is_at_full_rate = |tree: &Tree| tree.adapt.as_ref().is_none_or(|adapt| tree.rate == adapt.most);
    let adapting = live.recorded.filter(|policy| policy.adapts());
    if adapting.is_some() && !live.labels.iter().all(is_at_full_rate) {
        notes.add("the queues have drifted from a policy with `adapt`; that is left out, and the rates are today's");
    }
    let mut draft = fit::finish(draft, live, &mut notes);
    if let Some(recorded) = adapting.filter(|_| live.labels.iter().all(is_at_full_rate)) {
        adapt::add_keys(&mut draft, recorded);
    }
    draft
        .sections
        .iter_mut()
        .filter(|section| !section.is_ours)
        .for_each(|section| oversold::allow(section, &mut notes));
    let body = yaml::render(&draft);
    let header = yaml::comment("", &format!("Imported from {}.", live.interface));
    let remarks: String = notes.list.iter().map(|note| yaml::comment("", &format!("NOTE: {note}"))).collect();
    let body = fit::with_refusals(&body, live, &mut notes);
    let stop = notes.write_stops();
    Imported { policy: Some(format!("{header}{remarks}{stop}{body}")), notes: notes.list }
}

fn place<'a>(live: &Live<'a>, direction: Direction, device: &str, redirect: Option<&'a Filter>) -> Option<Place<'a>> {
    let (device, state) = live.state.devices.get_key_value(device)?;
    let root = state.root.as_ref()?;
    let is_ours = names::is_handle_of(device, root.handle);
    let queues = (is_ours && root.discipline.is_mq()).then_some(root.children.len());
    let root = if is_ours { root.with_queues_joined() } else { Cow::Borrowed(root) };
    Some(Place { direction, device, root, queues, redirect, is_ours })
}

fn through<'a>(live: &Live<'a>, direction: Direction, filter: &'a Filter) -> Option<Place<'a>> {
    place(live, direction, filter.redirects().flatten().next()?, Some(filter))
}

fn uplink<'a>(live: &Live<'a>, device: &'a Device) -> Option<Place<'a>> {
    let own = place(live, Direction::Uplink, live.interface, None)?;
    if !(own.is_ours && names::is_funnel(own.root.handle)) {
        return Some(own).filter(|own| own.root.handle != names::handle(own.device, Slot::Via));
    }
    device.root.iter().flat_map(|root| root.filters.values()).find_map(|filter| through(live, own.direction, filter))
}

/// In the order that packets meet them.
fn ingress_filters(device: &Device) -> impl Iterator<Item = (u16, &Filter)> {
    let slots = device.ingress.iter().flat_map(|ingress| ingress.foreign.iter().chain(ingress.arriving()));
    let ours_for_ipsec = names::DECRYPTED_PRIO..=names::ENCRYPTED_PRIO;
    slots.map(|(slot, filter)| (slot.prio, filter)).filter(move |(prio, _)| !ours_for_ipsec.contains(prio))
}

fn downlink<'a>(live: &Live<'a>, device: &'a Device) -> Option<Place<'a>> {
    let redirected = ingress_filters(device).find_map(|(_, filter)| through(live, Direction::Downlink, filter));
    redirected.or_else(|| place(live, Direction::Downlink, via(live.interface, live.state)?, None))
}

/// The device whose classes the interface's rules for downloads name, if that is no ifb.
pub fn via<'a>(interface: &str, state: &'a State) -> Option<&'a String> {
    let own = names::chain(interface, "VIA");
    let rules = state.firewall.values().flat_map(|ruleset| ruleset.rules());
    let exits = Vec::from_iter(
        rules.filter(|rule| rule.leads_to() == Some(&own)).filter_map(|rule| rule.case.required(Field::To)),
    );
    let holds_tree = |(name, device): &(&String, &Device)| {
        let handles = [Slot::Via, Slot::Queues].map(|slot| names::handle(name, slot));
        device.root.as_ref().is_some_and(|root| handles.contains(&root.handle))
            && exits.iter().any(|exit| exit.contains(interfaces::number(name)))
    };
    state.devices.iter().find(holds_tree).map(|(name, _)| name)
}

/// The interfaces that share a budget with this one, itself included.
fn sharers(live: &Live, places: &[Place], notes: &mut Notes) -> Vec<String> {
    let mut group = BTreeSet::from([live.interface.to_string()]);
    for place in places.iter().filter(|place| place.redirect.is_some()) {
        for (name, device) in live.state.devices.iter().filter(|(name, _)| *name != live.interface) {
            let ingress = ingress_filters(device).flat_map(|(_, filter)| filter.redirects()).flatten();
            if !ingress.chain(device.redirects()).any(|target| target == place.device) {
                continue;
            }
            if place.is_ours {
                group.insert(name.clone());
            } else {
                notes.add(format!("`{name}` shares `{}` with this interface, and is left out", place.device));
            }
        }
    }
    // The ifb is named after the whole group, with any members that are unplugged just now.
    let recorded = live.labels.iter().filter(|tree| places.iter().any(|place| place.device == tree.device));
    let recorded = recorded.filter(|tree| tree.interface != live.interface);
    group.extend(recorded.flat_map(|tree| tree.interface.split(',').map(String::from)));
    group.into_iter().collect()
}

/// Many scripts shape downloads as they leave by the LAN's interface.
fn note_other_shapers(live: &Live, notes: &mut Notes) {
    for (name, device) in live.roots.devices.iter().filter(|(name, _)| *name != live.interface) {
        let is_foreign = |root: &&Qdisc| !names::is_handle_of(name, root.handle);
        if device.root.as_ref().filter(is_foreign).is_some_and(|root| tree::limits(&root.discipline)) {
            notes.add(format!(
                "`{name}` has a shaper too, which is left out, so keep its rules; if it holds this link's downloads, \
                 `qosctl import {name}` gives the classes for a `downlink` with `via`"
            ));
        }
    }
}

/// A policer of all downloads becomes a downlink. Nothing else at ingress has a place in a policy.
fn other_ingress_filters(device: &Device, places: &[Place], draft: &mut PolicyDraft, notes: &mut Notes) {
    if let Some(prio) = device.ingress.as_ref().and_then(|slot| slot.foreign_egress) {
        notes.add(format!("the clsact's egress filters, from prio {prio} on, are left out, and stay in place"));
    }
    for (prio, filter) in ingress_filters(device) {
        let has_downlink = draft.sections.iter().any(|section| section.direction == Direction::Downlink);
        let policed = filter.actions().find_map(|action| match action {
            Action::Police { rate } if *rate > 0 => Some(rate * 8),
            _ => None,
        });
        if places.iter().any(|place| place.redirect.is_some_and(|used| std::ptr::eq(used, filter))) {
            filters::check_redirect(filter, notes);
        } else if let Some(rate) = policed.filter(|_| !has_downlink && filters::takes_everything(filter)) {
            notes.add(format!(
                "the ingress policer, which drops what exceeds {}, became a downlink that queues it, in both families",
                crate::units::rate(rate)
            ));
            draft.sections.push(SectionDraft::plain(Direction::Downlink, rate));
        } else {
            let what = format!("the ingress {} filter at prio {prio}", filter.classifier.name());
            notes.add(format!("{what} is left out"));
            filters::note_policer(filter, &what, notes);
        }
    }
}
