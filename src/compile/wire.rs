//! What a packet costs on the link.

use crate::diagnostic::{Code, Diagnostics};
use crate::model::{LinkFacts, Stab};
use crate::policy::{Framing, LinkLayer, Policy};

const TABLE_ENTRIES: u32 = 2048;

#[derive(Clone, Copy, Debug)]
pub struct Wire {
    pub link: Option<LinkLayer>,
    pub mtu: u32,
    /// The policy's `mtu` may be less, and does not stop larger packets.
    pub device_mtu: u32,
    pub header: u32,
}

impl Wire {
    /// For interfaces that share one tree.
    pub fn new(policy: &Policy, interfaces: &[(&String, &LinkFacts)], problems: &mut Diagnostics) -> Self {
        let facts =
            interfaces.iter().map(|(_, facts)| *facts).max_by_key(|facts| facts.mtu).cloned().unwrap_or_default();
        if let Some((odd, _)) =
            interfaces.iter().find(|(_, other)| other.header != facts.header).filter(|_| policy.link.is_some())
        {
            let span = policy.interfaces.first().map(|name| name.span).unwrap_or_default();
            let message =
                format!("`{odd}` has another link header than the rest, so one `link` cannot be right for all");
            problems.error(Code::Interface, span, message, "remove `link` or `shared`");
        }
        Self { link: policy.link, mtu: policy.mtu.unwrap_or(facts.mtu), device_mtu: facts.mtu, header: facts.header }
    }

    /// The same line's packets, queued on another device.
    pub fn on(self, device: &LinkFacts) -> Self {
        Self { header: device.header, ..self }
    }

    /// The bytes that a shaper charges for an IP packet.
    pub fn size(&self, ip_length: u64) -> u64 {
        self.link.map_or(ip_length + u64::from(self.header), |link| link.wire_size(ip_length))
    }

    /// The cost of the largest packet.
    pub fn frame(&self) -> u64 {
        self.size(self.mtu.into())
    }

    /// What a tbf's bucket must hold, since it drops any larger packet.
    pub fn largest_frame(&self) -> u64 {
        self.size(self.mtu.max(self.device_mtu).into())
    }

    /// What the packets that a device has counted take of the rate.
    pub fn bits(&self, bytes: u64, packets: u64) -> u64 {
        let Some(usual) = bytes.checked_div(packets).filter(|_| self.link.is_some()) else { return bytes * 8 };
        let bits = self.size(usual.saturating_sub(self.header.into())) * packets * 8;
        bits + (bits - self.payload_rate(bits))
    }

    pub fn payload_rate(&self, bits: u64) -> u64 {
        self.link.map_or(bits, |link| link.payload_rate(bits))
    }

    pub fn stab(&self) -> Option<Stab> {
        let link = self.link?;
        let atm = link.framing == Framing::Atm;
        // A qdisc already counts the device's own header.
        let overhead = link.overhead - self.header as i32;
        if atm || link.mpu > 0 {
            let mtu = (self.frame() as u32 + 1).next_power_of_two().max(TABLE_ENTRIES) - 1;
            return Some(Stab { atm, overhead, mpu: link.mpu, mtu, tsize: TABLE_ENTRIES });
        }
        (overhead != 0).then_some(Stab { overhead, ..Stab::default() })
    }
}
