//! The firewall rules that mark packets and connections.
//!
//! Every packet is classified anew, so a changed policy holds for open connections at once. The
//! connection mark carries a download's class to the ingress hook, which comes before NAT.

mod classify;
pub mod lists;
mod lookup;
mod writer;

use std::collections::BTreeMap;

use super::Context;
use crate::diagnostic::{Code, Diagnostics};
use crate::firewall::{self, Backend};
use crate::matching::{Case, Field, UDP, Values, syntax};
use crate::model::names::DEFAULT_MINOR;
use crate::model::{Direction, Effect, Features, FirewallKind, Guard, Handle, Kind, Mark, Masked, Ruleset, Table};
use crate::policy::Policy;
use writer::Writer;

const CONNECTION_IS_UNMARKED: Guard =
    Guard::Mark { of: Mark::Connection, bits: Masked { value: 0, mask: u32::MAX }, negated: false };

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
    let mut writer = Writer::new(backend, features.ipv6, policy.mark_mask);
    for interface in interfaces {
        writer.interface = interface.to_string();
        let replies = downlink.map(|downlink| incoming(&mut writer, downlink, problems));
        outgoing(&mut writer, uplink, downlink.zip(replies), problems);
    }
    writer.finish()
}

fn choose_backend(
    policy: &Policy,
    context: &Context,
    features: &Features,
    problems: &mut Diagnostics,
) -> &'static dyn Backend {
    let automatic = if features.iptables || !features.nft { FirewallKind::Iptables } else { FirewallKind::Nftables };
    let (kind, span) = policy.firewall.map_or((automatic, context.section.span), |named| (named.value, named.span));
    let backend = firewall::backend(kind);
    if let Some(table) = backend.abilities().tables_for(features.ipv6).find(|table| !features.has_program(*table)) {
        let message = format!("matching packets needs `{}`, which is not installed", backend.command(table).0);
        let fix = format!("install it: `apt-get install {}`", backend.abilities().package);
        problems.error(Code::KernelLacks, span, message, fix);
    }
    backend
}

/// Neither firewall can quote these characters in an interface's name.
fn check_names(policy: &Policy, backend: &dyn Backend, problems: &mut Diagnostics) {
    let mut names = Vec::from_iter(policy.interfaces.iter().map(|name| (name.value.clone(), name.span)));
    for entry in policy.sections.iter().flat_map(|section| &section.classes).flat_map(|class| &class.matches) {
        let listed =
            entry.cases.iter().filter_map(|case| case.test(Field::From)).flat_map(|test| test.values.intervals());
        names.extend(listed.map(|name| (syntax::show_interface(*name, '*'), entry.span)));
    }
    let wildcard = backend.abilities().wildcard;
    for (name, span) in names {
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
        return writer.always(chain, writer.set_mark(Mark::Packet, 0));
    };
    let keep = writer.name(if context.section.direction == Direction::Uplink { "UPKEEP" } else { "DNKEEP" });
    if !writer.has_chain(&keep) {
        for mark in
            context.section.classes.iter().filter(|class| class.takes_marked.is_some()).filter_map(|class| class.mark)
        {
            writer.when(&keep, &[writer.mark_is(mark.value)], Effect::Return);
        }
        writer.always(&keep, writer.set_mark(Mark::Packet, 0));
    }
    writer.always(chain, Effect::Jump(keep.clone()));
}

fn has_user_marks(context: &Context) -> bool {
    context.section.classes.iter().any(|class| class.takes_marked.is_some())
}

/// wg-quick compares and copies whole marks on UDP, and its rules may run after iptables' own.
fn udp() -> Case {
    Case::of(Field::Proto, Values::one(UDP))
}

fn by_interface(field: Field, writer: &Writer) -> Case {
    Case::of(field, Values::one(syntax::interface(&writer.interface)))
}

/// Keeps each download's class in its connection mark. Returns the chain that does so for
/// packets on their way out.
fn incoming(writer: &mut Writer, downlink: &Context, problems: &mut Diagnostics) -> String {
    let [before_routing, inbound, reply, down, back] =
        ["PRE", "IN", "REPLY", "DOWN", "BACK"].map(|role| writer.name(role));
    let arriving = by_interface(Field::From, writer);
    for (hook, chain) in [("PREROUTING", &before_routing), ("INPUT", &inbound), ("FORWARD", &inbound)] {
        writer.hook(hook, &arriving, chain);
    }

    // Other software may restore a whole connection mark, with our bits in it, ahead of routing.
    clear_marks(writer, &before_routing, Some(downlink));
    if writer.shares_priority_with_others() && !has_user_marks(downlink) {
        writer.rule(
            &before_routing,
            &udp(),
            &[writer.has_foreign_bits(Mark::Connection)],
            writer.set_mark(Mark::Connection, 0),
            None,
        );
    }

    if has_user_marks(downlink) {
        writer.copy_mark(&inbound, &[writer.mark_is(0)], Mark::Packet);
    }
    clear_marks(writer, &inbound, Some(downlink));
    classify::write(writer, downlink, &[(&down, false), (&back, true)], problems);
    for (chain, classifier) in [(&inbound, &down), (&reply, &back)] {
        writer.always(chain, Effect::Jump(classifier.clone()));
        writer.copy_mark(chain, &[], Mark::Connection);
        writer.always(chain, writer.set_mark(Mark::Packet, 0));
    }
    reply
}

/// wg-quick saves a tunnel's mark over the whole connection mark, and so over the download's class,
/// whenever a packet has exactly that mark. Once the connection holds both, the packet leaves with
/// our bits set, and its priority gives its own class. If replies stop passing the route check,
/// the connection loses its class on their arrival, and wg-quick gets to save its mark again.
fn hold_download_class(writer: &mut Writer, out: &str, uplink: Option<&Context>) {
    let [hold, up, steer] = ["HOLD", "UP", "STEER"].map(|role| writer.name(role));
    let holds_both = [
        writer.has_foreign_bits(Mark::Packet),
        writer.has_foreign_bits(Mark::Connection),
        writer.is_classified(Mark::Connection, true),
    ];
    writer.rule(out, &udp(), &holds_both, Effect::Goto(hold.clone()), None);
    if let Some(uplink) = uplink {
        clear_marks(writer, &hold, Some(uplink));
        writer.always(&hold, Effect::Classify(Handle::new(uplink.handle(), DEFAULT_MINOR)));
        writer.always(&hold, Effect::Jump(up.clone()));
        writer.always(&hold, Effect::Jump(steer.clone()));
    }
    writer.copy_mark(&hold, &[], Mark::Packet);
}

fn outgoing(
    writer: &mut Writer,
    uplink: Option<&Context>,
    downlink: Option<(&Context, String)>,
    problems: &mut Diagnostics,
) {
    let [out, up, steer] = ["OUT", "UP", "STEER"].map(|role| writer.name(role));
    writer.hook("POSTROUTING", &by_interface(Field::To, writer), &out);
    if writer.shares_priority_with_others() && downlink.as_ref().is_some_and(|(context, _)| !has_user_marks(context)) {
        hold_download_class(writer, &out, uplink);
    }
    let user_marks = uplink.is_some_and(has_user_marks);
    if user_marks && downlink.is_none() {
        writer.copy_mark(&out, &[writer.mark_is(0)], Mark::Packet);
    }
    clear_marks(writer, &out, uplink);
    // So that the first reply is in its class; later ones are classified as they arrive.
    if let Some((downlink, reply)) = &downlink {
        writer.when(
            &out,
            &[writer.is_classified(Mark::Connection, false), writer.mark_is(0)],
            Effect::Jump(reply.clone()),
        );
        if user_marks && downlink.section.mirrored {
            writer.copy_mark(&out, &[writer.is_classified(Mark::Connection, false)], Mark::Connection);
        }
    }
    let Some(uplink) = uplink else { return };

    // A scheduler obeys a packet's priority before any filter; pfifo_fast needs it for its bands.
    if uplink.section.leaves().all(|(_, class)| class.queue.kind != Some(Kind::PfifoFast)) {
        writer.always(&out, Effect::Classify(Handle::NONE));
    }
    writer.always(&out, Effect::Jump(up.clone()));
    let marked_by_rule = classify::write(writer, uplink, &[(&up, false)], problems);
    // Shows the class in conntrack, and has the kernel reassemble fragments before the rules see
    // them. A connection with any other mark is left alone: its owner may restore it whole.
    if downlink.is_none() && !user_marks {
        writer.copy_mark(&out, &[CONNECTION_IS_UNMARKED], Mark::Connection);
    }

    if uplink.features.fw && !writer.shares_priority_with_others() {
        return;
    }
    writer.declare(&steer);
    for (ids, mark) in marked_by_rule.iter().filter_map(|index| Some((uplink.ids[*index], uplink.ids[*index].mark?))) {
        writer.when(&steer, &[writer.mark_is(mark)], Effect::Classify(Handle::new(uplink.handle(), ids.minor)));
    }
    if uplink.features.fw {
        writer.rule(&out, &udp(), &[writer.has_foreign_bits(Mark::Packet)], Effect::Jump(steer.clone()), None);
    } else {
        writer.always(&out, Effect::Jump(steer.clone()));
    }
    if writer.shares_priority_with_others() {
        writer.rule(&out, &udp(), &[writer.has_foreign_bits(Mark::Packet)], writer.set_mark(Mark::Packet, 0), None);
    }
}
