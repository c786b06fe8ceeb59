//! The root options of HTB and HFSC.

use crate::model::{Discipline, Kind};
use crate::netlink::attributes::{Bytes, View};

const TCA_HTB_INIT: u16 = 2;
const TCA_HTB_DIRECT_QLEN: u16 = 5;
const HTB_PROTOCOL_VERSION: u32 = 3;

pub fn encode_htb(htb: &Discipline) -> Bytes {
    let global =
        Bytes::default().words(&[HTB_PROTOCOL_VERSION, htb.get("r2q") as u32, htb.get("default") as u32, 0, 0]);
    let options = Bytes::default().attr(TCA_HTB_INIT, &global.0);
    match htb.get("direct_qlen") as u32 {
        u32::MAX => options,
        packets => options.attr_u32(TCA_HTB_DIRECT_QLEN, packets),
    }
}

pub fn decode_htb(options: View) -> Discipline {
    let global = options.at(TCA_HTB_INIT);
    let htb = Discipline::new(Kind::Htb).with("r2q", global.u32(4).into()).with("default", global.u32(8).into());
    htb.with("direct_qlen", options.at(TCA_HTB_DIRECT_QLEN).number())
}

pub fn encode_hfsc(hfsc: &Discipline) -> Bytes {
    Bytes::default().raw(&(hfsc.get("default") as u16).to_ne_bytes())
}
