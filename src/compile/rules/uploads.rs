//! What a packet meets on its way out.
//!
//! A mark would outlive these rules, and be seen by IPsec's look-up after NAT and by a tunnel's
//! routing. So a class travels as the priority, unless that has another use.

use super::downloads::{self, REPLY};
use super::writer::Writer;
use super::{classify, has_user_marks, reset_marks, udp};
use crate::compile::Context;
use crate::matching::{Case, Family, Field, Values};
use crate::model::{Effect, Guard, Mark, Masked};

/// A connection with any other mark is left alone: its owner may restore it whole.
const CONNECTION_IS_UNMARKED: Guard =
    Guard::Mark { of: Mark::Connection, bits: Masked { value: 0, mask: u32::MAX }, negated: false };

/// wg-quick numbers its tunnels' marks upwards from 51820.
pub const WG_QUICK_MARKS: Masked = Masked { value: 0xca60, mask: !0x1f };

pub fn write(
    writer: &mut Writer,
    uplink: Option<&Context>,
    downlink: Option<&Context>,
    interfaces: &Values,
    may_track: bool,
) {
    let out = writer.name("OUT");
    writer.hook("POSTROUTING", &Case::of(Field::To, interfaces.clone()), &out);
    downlink.into_iter().for_each(|downlink| foresee_replies(writer, &out, uplink, downlink));
    uplink.into_iter().for_each(|uplink| give_class(writer, &out, uplink, may_track && downlink.is_none()));
    hold_download_class(writer, &out, downlink);
}

/// Downloads that leave by the LAN's interface are classified as uploads are.
pub fn write_via(writer: &mut Writer, downlink: &Context, path: &Case, may_track: bool) {
    let chain = writer.name("VIA");
    writer.hook("POSTROUTING", path, &chain);
    give_class(writer, &chain, downlink, may_track);
}

fn give_class(writer: &mut Writer, out: &str, uplink: &Context, by_connection: bool) {
    let (up, carrier) = (writer.name(if uplink.section.via.is_some() { "DOWN" } else { "UP" }), uplink.carrier);
    if carrier.priority || writer.shares_priority_with_others() {
        classify::to_priority(writer, uplink, &up, by_connection);
    }
    if carrier.priority {
        writer.always(out, Effect::Jump(up.clone()));
    }
    if carrier.mark {
        set_marks(writer, out, uplink, by_connection);
        if writer.shares_priority_with_others() {
            spare_tunnel(writer, out, (!carrier.priority).then_some(&up));
        }
    } else if carrier.noted {
        let [note, classifier] = ["NOTE", "MARK"].map(|role| writer.name(role));
        classify::to_mark(writer, uplink, &classifier, false);
        downloads::save_class(writer, &note, classifier);
        writer.when(out, &[Guard::Unconfirmed, CONNECTION_IS_UNMARKED, writer.mark_is(0)], Effect::Jump(note));
    }
}

/// Frames that cross a bridge meet no other rule.
pub fn write_for_frames(writer: &mut Writer, uplink: &Context, path: &Case, routed_too: bool) {
    if path.required(Field::To).is_none_or(Values::is_empty) {
        return;
    }
    let out = writer.name(if uplink.section.via.is_some() { "VIA" } else { "OUT" });
    // nft cannot look behind a second tag, so such frames are left to the filters.
    let paths = match uplink.carrier.frames {
        true => Vec::from_iter(Family::BOTH.into_iter().filter_map(|family| path.within(family))),
        false => vec![path.clone()],
    };
    for hook in ["FORWARD"].into_iter().chain(routed_too.then_some("OUTPUT")) {
        paths.iter().for_each(|path| writer.hook(hook, path, &out));
    }
    match uplink.carrier.priority {
        true => classify::to_priority(writer, uplink, &out, false),
        false => {
            reset_marks(writer, &out, uplink, uplink.default_mark());
            classify::to_mark(writer, uplink, &out, false);
        }
    }
}

/// So that the first reply is in its class; later ones are classified as they arrive.
fn foresee_replies(writer: &mut Writer, out: &str, uplink: Option<&Context>, downlink: &Context) {
    let takes_marked = uplink.is_some_and(has_user_marks);
    if !takes_marked {
        // Other software may have restored a whole connection mark.
        writer.always(out, writer.set_mark(Mark::Packet, 0));
    }
    // If the default class has no mark, its connections never look classified.
    let once = (downlink.default_mark() == 0).then_some(Guard::Unconfirmed);
    // In a VRF no rule can tell a download by its interface, so only uploads bring an edit to its connection.
    let guards = match writer.link.in_vrf || downloads::is_told_by_uploads(downlink) {
        true => vec![writer.mark_is(0)],
        false => {
            [vec![writer.is_classified(Mark::Connection, false), writer.mark_is(0)], Vec::from_iter(once)].concat()
        }
    };
    writer.when(out, &guards, Effect::Jump(writer.name(REPLY)));
    if takes_marked && downlink.section.mirrored {
        writer.copy_mark(
            out,
            &[writer.is_classified(Mark::Connection, false), writer.is_classified(Mark::Packet, true)],
            Mark::Connection,
        );
    }
}

fn set_marks(writer: &mut Writer, out: &str, uplink: &Context, by_connection: bool) {
    let chain = writer.name(if uplink.section.via.is_some() { "DNMARK" } else { "MARK" });
    if has_user_marks(uplink) && by_connection {
        writer.copy_mark(out, &[writer.mark_is(0)], Mark::Packet);
    }
    reset_marks(writer, out, uplink, uplink.default_mark());
    classify::to_mark(writer, uplink, &chain, false);
    writer.always(out, Effect::Jump(chain));
    if uplink.carrier.noted {
        writer.copy_mark(out, &[CONNECTION_IS_UNMARKED], Mark::Connection);
    }
}

fn is_wg_quicks(writer: &Writer) -> Guard {
    let mask = WG_QUICK_MARKS.mask & !writer.mask;
    Guard::Mark { of: Mark::Packet, bits: Masked { value: WG_QUICK_MARKS.value & mask, mask }, negated: false }
}

/// wg-quick compares the whole mark of its tunnel's packets, so those go by their priority.
fn spare_tunnel(writer: &mut Writer, out: &str, by_priority: Option<&String>) {
    let effects = by_priority.cloned().map(Effect::Jump).into_iter().chain([writer.set_mark(Mark::Packet, 0)]);
    effects.for_each(|effect| writer.rule(out, &udp(), &[is_wg_quicks(writer)], effect, None));
}

/// wg-quick saves a tunnel's mark over the whole connection mark, and so over the download's class,
/// whenever a packet has exactly that mark. Once the connection holds both, the packet leaves with
/// our bits set, and its priority gives its own class. If replies stop passing the route check,
/// the connection loses its class on their arrival, and wg-quick gets to save its mark again.
pub fn hold_download_class(writer: &mut Writer, out: &str, downlink: Option<&Context>) {
    if !writer.shares_priority_with_others() || downlink.is_none_or(has_user_marks) {
        return;
    }
    let holds_both =
        [is_wg_quicks(writer), writer.has_foreign_bits(Mark::Connection), writer.is_classified(Mark::Connection, true)];
    let restore = Effect::CopyMark { to: Mark::Packet, read: writer.mask, cleared: writer.mask };
    writer.rule(out, &udp(), &holds_both, restore, None);
}
