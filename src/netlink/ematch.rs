//! The one extended match that qosctl uses: `meta(priority shift S eq N)`.

use super::attributes::{Bytes, View};

const TCA_EMATCH_TREE_HDR: u16 = 1;
const TCA_EMATCH_TREE_LIST: u16 = 2;
const TCF_EM_META: u16 = 4;
const TCA_EM_META_HDR: u16 = 1;
const TCA_EM_META_RVALUE: u16 = 3;
/// A `struct tcf_meta_val` has its type above its id.
const META_CONSTANT: u16 = 1 << 12;
const META_PRIORITY: u16 = META_CONSTANT | 6;
/// Of `struct tcf_ematch_hdr`.
const MATCH_HEADER: usize = 8;

fn halves(values: &[u16]) -> Bytes {
    values.iter().fold(Bytes::default(), |bytes, value| bytes.raw(&value.to_ne_bytes()))
}

fn match_header() -> Bytes {
    halves(&[0, TCF_EM_META, 0, 0])
}

/// With equality as the operator.
fn operands(shift: u8) -> Bytes {
    halves(&[META_PRIORITY]).raw(&[shift, 0]).raw(&halves(&[META_CONSTANT, 0]).0)
}

pub fn priority_is(value: u32, shift: u8) -> Bytes {
    let only = match_header().attr(TCA_EM_META_HDR, &operands(shift).0).attr_u32(TCA_EM_META_RVALUE, value);
    Bytes::default()
        .attr(TCA_EMATCH_TREE_HDR, &halves(&[1, 0]).0)
        .nest(TCA_EMATCH_TREE_LIST, Bytes::default().attr(1, &only.0))
}

/// `None` for any other tree of matches.
pub fn tested_priority(tree: View, shift: u8) -> Option<u32> {
    let only = tree.at(TCA_EMATCH_TREE_LIST).at(1);
    let attributes = only.skip(MATCH_HEADER);
    let is_ours = tree.at(TCA_EMATCH_TREE_HDR).u16(0) == 1
        && only.0.starts_with(&match_header().0)
        && attributes.at(TCA_EM_META_HDR).0 == operands(shift).0
        && attributes.others(&[TCA_EM_META_HDR, TCA_EM_META_RVALUE]).is_empty();
    is_ours.then(|| attributes.at(TCA_EM_META_RVALUE).u32(0))
}
