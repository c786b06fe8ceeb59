//! Size tables. The kernel dumps a table's description, never its entries.

use super::attributes::{Bytes, LINKLAYER_ATM, LINKLAYER_ETHERNET, View};
use crate::model::{Stab, atm_cells};

pub const TCA_STAB: u16 = 8;
const TCA_STAB_BASE: u16 = 1;
const TCA_STAB_DATA: u16 = 2;

/// Each entry holds the cost of the largest packet in its cell.
fn cost(stab: &Stab, cell_log: u8, entry: u32) -> u64 {
    let size = (u64::from(entry + 1) << cell_log).max(stab.mpu.into());
    if stab.atm { atm_cells(size) } else { size }
}

/// How far a packet's size is shifted to find its entry, and the entry to give its cost.
fn shifts(stab: &Stab) -> [u8; 2] {
    let cell_log = (0..32).find(|log| stab.mtu >> log < stab.tsize).unwrap_or(0);
    let largest = stab.tsize.checked_sub(1).map_or(0, |last| cost(stab, cell_log, last));
    [cell_log, (0..48).find(|log| largest >> log <= u16::MAX.into()).unwrap_or(0)]
}

fn base(stab: &Stab) -> Bytes {
    let cell_align: i16 = if stab.tsize == 0 { 0 } else { -1 };
    let linklayer = if stab.atm { LINKLAYER_ATM } else { LINKLAYER_ETHERNET };
    let base = Bytes::default().raw(&shifts(stab)).raw(&cell_align.to_ne_bytes());
    base.words(&[stab.overhead as u32, linklayer.into(), stab.mpu, stab.mtu, stab.tsize])
}

pub fn encode(stab: &Stab) -> Bytes {
    let [cell_log, size_log] = shifts(stab);
    let entry = |entry| ((cost(stab, cell_log, entry) >> size_log) as u16).to_ne_bytes();
    let table: Vec<u8> = (0..stab.tsize).flat_map(entry).collect();
    let attributes = Bytes::default().attr(TCA_STAB_BASE, &base(stab).0);
    Bytes::default().nest(TCA_STAB, if table.is_empty() { attributes } else { attributes.attr(TCA_STAB_DATA, &table) })
}

pub fn decode(stab: View) -> Stab {
    let base = stab.at(TCA_STAB_BASE);
    Stab {
        overhead: base.u32(4) as i32,
        atm: base.u32(8) == u32::from(LINKLAYER_ATM),
        mpu: base.u32(12),
        mtu: base.u32(16),
        tsize: base.u32(20),
    }
}

/// Whether the table is laid out as `encode` would do it, which is as tc does.
pub fn is_whole(stab: View) -> bool {
    let (theirs, ours) = (stab.at(TCA_STAB_BASE), base(&decode(stab)));
    stab.others(&[TCA_STAB_BASE]).is_empty() && theirs.0.len() == ours.0.len() && theirs.u32(0) == View(&ours.0).u32(0)
}
