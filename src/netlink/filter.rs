//! The fw, u32 and flow classifiers.

use super::attributes::{Bytes, View};
use super::socket::Failure;
use super::{Link, action};
use crate::model::{Classifier, U32Key, U32Node, Verdict, names};
use crate::plan::FilterEntry;

/// The same number in fw and u32.
const CLASSID: u16 = 1;
const TCA_FW_POLICE: u16 = 2;
const TCA_FW_INDEV: u16 = 3;
const TCA_FW_ACT: u16 = 4;
const TCA_FW_MASK: u16 = 5;
const TCA_U32_LINK: u16 = 3;
const TCA_U32_DIVISOR: u16 = 4;
const TCA_U32_SEL: u16 = 5;
const TCA_U32_POLICE: u16 = 6;
const TCA_U32_ACT: u16 = 7;
const TCA_U32_INDEV: u16 = 8;
const TCA_U32_MARK: u16 = 10;
const TC_U32_TERMINAL: u8 = 1;
/// Of `struct tc_u32_sel` without its keys, and of each key.
const U32_STRUCT_SIZE: usize = 16;
const TCA_FLOW_KEYS: u16 = 1;
const TCA_FLOW_MODE: u16 = 2;
const TCA_FLOW_DIVISOR: u16 = 8;
const TCA_FLOW_PERTURB: u16 = 12;
const FLOW_MODE_HASH: u32 = 1;

/// The classifier's name, the entry's handle and its options.
pub fn encode(entry: &FilterEntry, links: &[Link]) -> Result<(&'static str, u32, Bytes), Failure> {
    let with_verdict = |verdict: &Verdict, actions_id| -> Result<Bytes, Failure> {
        let options =
            verdict.class.into_iter().fold(Bytes::default(), |options, class| options.attr_u32(CLASSID, class.into()));
        Ok(if verdict.actions.is_empty() {
            options
        } else {
            options.nest(actions_id, action::encode(&verdict.actions, links)?)
        })
    };
    Ok(match entry {
        FilterEntry::Fw { mask, mark, verdict } => {
            ("fw", *mark, with_verdict(verdict, TCA_FW_ACT)?.attr_u32(TCA_FW_MASK, *mask))
        }
        FilterEntry::U32(node) => {
            let head = Bytes::default().raw(&[TC_U32_TERMINAL, 0, node.keys.len() as u8, 0]).words(&[0; 3]);
            let selector = node.keys.iter().fold(head, |selector, key| {
                selector.words(&[key.mask.to_be(), key.value.to_be(), key.offset as u32, 0])
            });
            let options = with_verdict(&node.verdict, TCA_U32_ACT)?.attr(TCA_U32_SEL, &selector.0);
            let options = node.from_ifb.iter().fold(options, |options, ifb| options.attr_text(TCA_U32_INDEV, ifb));
            let with_mark = |options: Bytes, (value, mask)| {
                options.attr(TCA_U32_MARK, &Bytes::default().words(&[value, mask, 0]).0)
            };
            ("u32", node.handle, node.mark.into_iter().fold(options, with_mark))
        }
        FilterEntry::Flow { keys, divisor, perturb } => {
            let options = Bytes::default()
                .attr_u32(TCA_FLOW_KEYS, *keys)
                .attr_u32(TCA_FLOW_MODE, FLOW_MODE_HASH)
                .attr_u32(TCA_FLOW_DIVISOR, *divisor);
            ("flow", 1, if *perturb == 0 { options } else { options.attr_u32(TCA_FLOW_PERTURB, *perturb) })
        }
    })
}

/// One record of a dump, as a classifier with at most one entry. Each priority opens with a
/// record that has no handle, and u32 adds one for its hash table.
pub fn decode(kind: &str, handle: u32, options: View, links: &[Link]) -> Classifier {
    let verdict = |actions_id, police_id| {
        let police = options.get(police_id).map(action::decode_police);
        let actions = action::decode(options.at(actions_id), links).into_iter().chain(police).collect();
        Verdict { class: options.get(CLASSID).map(|class| class.u32(0).into()), actions }
    };
    let has = |id| options.get(id).is_some();
    match kind {
        "fw" if !has(TCA_FW_INDEV) => Classifier::Fw {
            mask: options.get(TCA_FW_MASK).map_or(u32::MAX, |mask| mask.u32(0)),
            entries: (handle != 0).then(|| (handle, verdict(TCA_FW_ACT, TCA_FW_POLICE))).into_iter().collect(),
        },
        "u32" if handle == 0 || (options.at(TCA_U32_DIVISOR).number() == 1 && !has(TCA_U32_SEL)) => {
            Classifier::U32 { nodes: Vec::new() }
        }
        "u32" if is_plain_u32(options) => {
            let keys = options.at(TCA_U32_SEL).skip(U32_STRUCT_SIZE).0.chunks(U32_STRUCT_SIZE).map(View);
            let keys = keys.map(|key| U32Key {
                mask: u32::from_be(key.u32(0)),
                value: u32::from_be(key.u32(4)),
                offset: key.u32(8) as i32,
            });
            let mark = options.get(TCA_U32_MARK).map(|mark| (mark.u32(0), mark.u32(4)));
            Classifier::U32 {
                nodes: vec![U32Node {
                    handle,
                    keys: keys.collect(),
                    mark,
                    from_ifb: options.get(TCA_U32_INDEV).map(View::text),
                    verdict: verdict(TCA_U32_ACT, TCA_U32_POLICE),
                }],
            }
        }
        "flow" if handle == 0 || options.at(TCA_FLOW_MODE).u32(0) == FLOW_MODE_HASH => {
            let [keys, divisor, perturb] =
                [TCA_FLOW_KEYS, TCA_FLOW_DIVISOR, TCA_FLOW_PERTURB].map(|id| options.at(id).u32(0));
            Classifier::Flow { keys, divisor, perturb }
        }
        _ => Classifier::Opaque { kind: kind.into() },
    }
}

/// A node with fixed offsets that ends the search: no links, hashing or next-header keys.
fn is_plain_u32(options: View) -> bool {
    let selector = options.at(TCA_U32_SEL);
    let fixed_offsets = selector.skip(U32_STRUCT_SIZE).0.chunks(U32_STRUCT_SIZE).all(|key| View(key).u32(12) == 0);
    selector.u8(0) == TC_U32_TERMINAL
        && fixed_offsets
        && options.get(TCA_U32_LINK).is_none()
        && options.get(TCA_U32_INDEV).is_none_or(|device| names::is_ifb(&device.text()))
}

/// Adds a later record of the same priority to what was read of it so far.
pub fn extend(classifier: &mut Classifier, record: Classifier) {
    match (&mut *classifier, record) {
        (Classifier::Fw { mask, entries }, Classifier::Fw { mask: new_mask, entries: new }) => {
            *mask = new_mask;
            entries.extend(new);
        }
        (Classifier::U32 { nodes }, Classifier::U32 { nodes: new }) => nodes.extend(new),
        (Classifier::Opaque { .. }, _) => {}
        (_, record) => *classifier = record,
    }
}
