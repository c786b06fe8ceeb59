//! The firewall rules that mark packets and connections.
//!
//! Every packet is classified anew, so a changed policy holds for open connections at once. The
//! connection mark carries a download's class to the ingress hook, which comes before NAT.

mod classify;
mod iptables;
mod lookup;
mod nft;
mod writer;

use std::collections::BTreeMap;

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::model::names::DEFAULT_MINOR;
use crate::model::{Direction, Features, Handle, Kind, Ruleset, Table};
use crate::policy::{Backend, Case, Family, Policy, UDP};
pub use nft::PRIORITY as NFT_PRIORITY;
use writer::{Action, Guard, Writer};

pub fn build(
    policy: &Policy,
    interfaces: &[&str],
    contexts: &[Context],
    features: &Features,
    problems: &mut Diagnostics,
) -> BTreeMap<Table, Ruleset> {
    let classifying = |direction| {
        contexts.iter().find(|context| context.section.direction == direction && context.section.classifies())
    };
    let (uplink, downlink) = (classifying(Direction::Uplink), classifying(Direction::Downlink));
    let Some(first) = uplink.or(downlink) else { return BTreeMap::new() };

    let backend = choose_backend(policy, first, features, problems);
    check_names(policy, backend, problems);
    let families = if features.ipv6 || backend == Backend::Nftables { &Family::BOTH[..] } else { &[Family::V4] };
    let mut writer = Writer::new(backend, families, policy.mark_mask);
    for interface in interfaces {
        writer.interface = interface.to_string();
        let replies = downlink.map(|downlink| incoming(&mut writer, downlink, problems));
        outgoing(&mut writer, uplink, downlink.zip(replies), problems);
    }
    writer.finish()
}

fn choose_backend(policy: &Policy, context: &Context, features: &Features, problems: &mut Diagnostics) -> Backend {
    let automatic = if features.iptables || !features.nft { Backend::Iptables } else { Backend::Nftables };
    let (backend, span) = policy.firewall.map_or((automatic, context.section.span), |named| (named.value, named.span));
    let missing = match backend {
        Backend::Iptables if !features.iptables => Some(("iptables-restore", "iptables")),
        Backend::Iptables if features.ipv6 && !features.ip6tables => Some(("ip6tables-restore", "iptables")),
        Backend::Nftables if !features.nft => Some(("nft", "nftables")),
        _ => None,
    };
    if let Some((program, package)) = missing {
        let message = format!("matching packets needs `{program}`, which is not installed");
        problems.error(Code::KernelLacks, span, message, format!("install it: `apt-get install {package}`"));
    }
    backend
}

/// Neither firewall can quote these characters in an interface's name.
fn check_names(policy: &Policy, backend: Backend, problems: &mut Diagnostics) {
    let entries = policy.sections.iter().flat_map(|section| &section.classes).flat_map(|class| &class.matches);
    let matched =
        entries.flat_map(|entry| entry.cases.iter().filter_map(|case| Some((case.from.as_ref()?, entry.span))));
    let wildcard = if backend == Backend::Iptables { '+' } else { '*' };
    for (name, span) in policy.interfaces.iter().map(|name| (&name.value, name.span)).chain(matched) {
        if name.contains(['"', '\\']) || name.ends_with(wildcard) {
            let message = format!("the firewall would misread the interface name `{name}`");
            problems.error(
                Code::Interface,
                span,
                message,
                format!("name one interface, with no quote, backslash or final `{wildcard}`"),
            );
        }
    }
}

/// Clears our bits of the packet's mark, unless the user's firewall chose a class with them.
fn clear_marks(writer: &mut Writer, chain: &str, context: Option<&Context>) {
    let Some(context) = context.filter(|context| has_user_marks(context)) else {
        return writer.always(chain, Action::SetMark(0));
    };
    let keep = writer.name(if context.section.direction == Direction::Uplink { "UPKEEP" } else { "DNKEEP" });
    if !writer.has_chain(&keep) {
        for mark in context.section.classes.iter().filter(|class| class.takes_marked).filter_map(|class| class.mark) {
            writer.when(&keep, &[Guard::MarkIs(mark.value)], Action::Return);
        }
        writer.always(&keep, Action::SetMark(0));
    }
    writer.always(chain, Action::Jump(&keep));
}

fn has_user_marks(context: &Context) -> bool {
    context.section.classes.iter().any(|class| class.takes_marked)
}

/// wg-quick compares and copies whole marks on UDP, and its rules may run after iptables' own.
fn udp() -> Case {
    Case { proto: Some(UDP), ..Case::default() }
}

/// Keeps each download's class in its connection mark. Returns the chain that does so for
/// packets on their way out.
fn incoming(writer: &mut Writer, downlink: &Context, problems: &mut Diagnostics) -> String {
    let [before_routing, inbound, reply, down, back] =
        ["PRE", "IN", "REPLY", "DOWN", "BACK"].map(|role| writer.name(role));
    let arriving = Case { from: Some(writer.interface.clone()), ..Case::default() };
    for (hook, chain) in [("PREROUTING", &before_routing), ("INPUT", &inbound), ("FORWARD", &inbound)] {
        writer.hook(hook, &arriving, chain);
    }

    // Other software may restore a whole connection mark, with our bits in it, ahead of routing.
    clear_marks(writer, &before_routing, Some(downlink));
    if writer.shares_priority_with_others() && !has_user_marks(downlink) {
        writer.rule(&before_routing, &udp(), &[Guard::ForeignConnectionBits], Action::ClearConnection, None);
    }

    if has_user_marks(downlink) {
        writer.when(&inbound, &[Guard::MarkIs(0)], Action::Restore);
    }
    clear_marks(writer, &inbound, Some(downlink));
    classify::write(writer, downlink, &[(&down, false), (&back, true)], problems);
    for (chain, classifier) in [(&inbound, &down), (&reply, &back)] {
        writer.always(chain, Action::Jump(classifier));
        writer.always(chain, Action::Save);
        writer.always(chain, Action::SetMark(0));
    }
    reply
}

/// wg-quick saves a tunnel's mark over the whole connection mark, and so over the download's class,
/// whenever a packet has exactly that mark. Once the connection holds both, the packet leaves with
/// our bits set, and its priority gives its own class. If replies stop passing the route check,
/// the connection loses its class on their arrival, and wg-quick gets to save its mark again.
fn hold_download_class(writer: &mut Writer, out: &str, uplink: Option<&Context>) {
    let [hold, up, steer] = ["HOLD", "UP", "STEER"].map(|role| writer.name(role));
    let holds_both = [Guard::ForeignBits, Guard::ForeignConnectionBits, Guard::ConnectionClassified];
    writer.rule(out, &udp(), &holds_both, Action::Goto(&hold), None);
    if let Some(uplink) = uplink {
        clear_marks(writer, &hold, Some(uplink));
        writer.always(&hold, Action::Classify(Handle::new(uplink.handle(), DEFAULT_MINOR)));
        writer.always(&hold, Action::Jump(&up));
        writer.always(&hold, Action::Jump(&steer));
    }
    writer.always(&hold, Action::Restore);
}

fn outgoing(
    writer: &mut Writer,
    uplink: Option<&Context>,
    downlink: Option<(&Context, String)>,
    problems: &mut Diagnostics,
) {
    let [out, up, steer] = ["OUT", "UP", "STEER"].map(|role| writer.name(role));
    writer.hook("POSTROUTING", &Case { to: Some(writer.interface.clone()), ..Case::default() }, &out);
    if writer.shares_priority_with_others() && downlink.as_ref().is_some_and(|(context, _)| !has_user_marks(context)) {
        hold_download_class(writer, &out, uplink);
    }
    let user_marks = uplink.is_some_and(has_user_marks);
    if user_marks && downlink.is_none() {
        writer.when(&out, &[Guard::MarkIs(0)], Action::Restore);
    }
    clear_marks(writer, &out, uplink);
    // So that the first reply is in its class; later ones are classified as they arrive.
    if let Some((downlink, reply)) = &downlink {
        writer.when(&out, &[Guard::ConnectionUnclassified, Guard::MarkIs(0)], Action::Jump(reply));
        if user_marks && downlink.section.mirrored {
            writer.when(&out, &[Guard::ConnectionUnclassified], Action::Save);
        }
    }
    let Some(uplink) = uplink else { return };

    // A scheduler obeys a packet's priority before any filter; pfifo_fast needs it for its bands.
    if uplink.section.leaves().all(|(_, class)| class.queue.kind != Some(Kind::PfifoFast)) {
        writer.always(&out, Action::Classify(Handle::NONE));
    }
    writer.always(&out, Action::Jump(&up));
    let marked_by_rule = classify::write(writer, uplink, &[(&up, false)], problems);
    // Shows the class in conntrack, and has the kernel reassemble fragments before the rules see
    // them. A connection with any other mark is left alone: its owner may restore it whole.
    if downlink.is_none() && !user_marks {
        writer.when(&out, &[Guard::ConnectionUnmarked], Action::Save);
    }

    if uplink.features.fw && !writer.shares_priority_with_others() {
        return;
    }
    writer.declare(&steer);
    for (ids, mark) in marked_by_rule.iter().filter_map(|index| Some((uplink.ids[*index], uplink.ids[*index].mark?))) {
        writer.when(&steer, &[Guard::MarkIs(mark)], Action::Classify(Handle::new(uplink.handle(), ids.minor)));
    }
    if uplink.features.fw {
        writer.rule(&out, &udp(), &[Guard::ForeignBits], Action::Jump(&steer), None);
    } else {
        writer.always(&out, Action::Jump(&steer));
    }
    if writer.shares_priority_with_others() {
        writer.rule(&out, &udp(), &[Guard::ForeignBits], Action::SetMark(0), None);
    }
}
