//! Size tables. The kernel dumps a table's description, never its entries.

use super::attributes::{Bytes, LINKLAYER_ATM, LINKLAYER_ETHERNET, View};
use crate::model::{Stab, atm_cells};

pub const TCA_STAB: u16 = 8;
const TCA_STAB_BASE: u16 = 1;
const TCA_STAB_DATA: u16 = 2;

pub fn encode(stab: &Stab) -> Bytes {
    let cell_log = (0..32).find(|log| stab.mtu >> log < stab.tsize).unwrap_or(0);
    // Each entry holds the cost of the largest packet in its cell.
    let cost = |entry: u32| {
        let size = (u64::from(entry + 1) << cell_log).max(stab.mpu.into());
        if stab.atm { atm_cells(size) } else { size }
    };
    let largest = stab.tsize.checked_sub(1).map_or(0, cost);
    let size_log = (0..48).find(|log| largest >> log <= u16::MAX.into()).unwrap_or(0);
    let cell_align: i16 = if stab.tsize == 0 { 0 } else { -1 };
    let linklayer = if stab.atm { LINKLAYER_ATM } else { LINKLAYER_ETHERNET };
    let base = Bytes::default().raw(&[cell_log, size_log]).raw(&cell_align.to_ne_bytes());
    let base = base.words(&[stab.overhead as u32, linklayer.into(), stab.mpu, stab.mtu, stab.tsize]);

    let table: Vec<u8> = (0..stab.tsize).flat_map(|entry| ((cost(entry) >> size_log) as u16).to_ne_bytes()).collect();
    let attributes = Bytes::default().attr(TCA_STAB_BASE, &base.0);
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
