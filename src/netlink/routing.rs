//! Routing rules that look at a packet's mark.

use super::socket::{Failure, Socket};

const FIB_RULE_HDR: usize = 12;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_FWMASK: u16 = 16;

pub struct MarkRule {
    pub is_ipv6: bool,
    pub priority: u32,
    pub mark: u32,
    pub mask: u32,
}

impl Socket {
    /// Needs no privilege. A kernel without policy routing has none.
    pub fn mark_rules(&mut self) -> Result<Vec<MarkRule>, Failure> {
        let rules = self.dump(libc::RTM_GETRULE, &[0; FIB_RULE_HDR], |message| {
            let attributes = message.skip(FIB_RULE_HDR);
            Some(MarkRule {
                is_ipv6: i32::from(message.u8(0)) == libc::AF_INET6,
                priority: attributes.at(FRA_PRIORITY).u32(0),
                mark: attributes.at(FRA_FWMARK).u32(0),
                mask: attributes.get(FRA_FWMASK)?.u32(0),
            })
        });
        rules.or_else(|failure| if failure.errno == libc::EOPNOTSUPP { Ok(Vec::new()) } else { Err(failure) })
    }
}
