//! `struct tc_sfq_qopt_v1`.

use super::red;
use crate::model::{Discipline, Kind};
use crate::netlink::attributes::{Bytes, View};

const WORDS: [&str; 7] = ["quantum", "perturb", "limit", "divisor", "flows", "depth", "headdrop"];
const RED_AT: usize = 4 * WORDS.len();
const PROBABILITY_AT: usize = RED_AT + 16;
const STATISTICS: [u32; 6] = [0; 6];

pub fn encode(sfq: &Discipline) -> Bytes {
    // Given a limit, the kernel lowers `flows` to it; its own default limit leaves them alone.
    let word = |name| if name == "limit" && sfq.get("flows") > sfq.get("limit") { 0 } else { sfq.get(name) as u32 };
    red::encode_parameters(Bytes::default().words(&WORDS.map(word)), sfq, "redflowlimit")
        .words(&[sfq.get("probability") as u32])
        .words(&STATISTICS)
}

pub fn decode(options: View) -> Discipline {
    let mut sfq = Discipline::new(Kind::Sfq).with("probability", options.u32(PROBABILITY_AT).into());
    WORDS.iter().enumerate().for_each(|(index, name)| sfq.set(name, options.u32(4 * index).into()));
    red::decode_parameters(&mut sfq, options.skip(RED_AT), 0);
    sfq
}
