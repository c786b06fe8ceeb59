//! A device's offloads and driver queues.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::ethtool;
use crate::error::{During, Error, ErrorKind, Result};
use crate::model::{Setting, Transmitter};
use crate::netlink::{Link, Socket};

/// The kernel turns TSO's other variants off and on with these.
fn offload_names(setting: Setting) -> &'static [&'static str] {
    match setting {
        Setting::Tso => &["tx-tcp-segmentation", "tx-tcp6-segmentation", "tx-tcp-accecn-segmentation"],
        Setting::Gso => &["tx-generic-segmentation"],
        _ => &["rx-gro"],
    }
}

/// The device's directory in sysfs, unless /sys was mounted for another network namespace,
/// where the same name is another device.
pub fn sysfs(link: &Link) -> Option<PathBuf> {
    let directory = Path::new("/sys/class/net").join(&link.name);
    let holds =
        |file: &str, value: String| fs::read_to_string(directory.join(file)).is_ok_and(|text| text.trim() == value);
    let address = link.address.iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":");
    (holds("ifindex", link.index.to_string()) && holds("address", address)).then_some(directory)
}

/// One file for each transmit queue.
fn bql_files(link: &Link) -> Vec<PathBuf> {
    // With no hardware address, there is no driver queue, and no sure way to tell the device.
    let queues = sysfs(link)
        .filter(|_| link.address.iter().any(|byte| *byte != 0))
        .and_then(|directory| fs::read_dir(directory.join("queues")).ok());
    queues
        .into_iter()
        .flatten()
        .flatten()
        .map(|queue| queue.path().join("byte_queue_limits/limit_max"))
        .filter(|file| file.exists())
        .collect()
}

pub fn transmitter(link: &Link) -> Transmitter {
    let listed = sysfs(link).and_then(|directory| fs::read_dir(directory.join("queues")).ok());
    let queues =
        listed.into_iter().flatten().flatten().filter(|queue| queue.file_name().as_bytes().starts_with(b"tx-"));
    let queues = Vec::from_iter(queues.map(|queue| queue.path()));
    let mut masks = queues.iter().flat_map(|queue| ["xps_cpus", "xps_rxqs"].map(|file| fs::read(queue.join(file))));
    Transmitter {
        queues: match queues.len() {
            0 => ethtool::transmit_channels(&link.name).unwrap_or(link.transmit_queues),
            count => count as u32,
        },
        has_xps: masks.any(|mask| mask.is_ok_and(|mask| mask.iter().any(|digit| !b"0,\n".contains(digit)))),
    }
}

/// `None` where the device has no such setting.
pub fn read(link: &Link, setting: Setting) -> Option<u64> {
    match setting {
        Setting::Txqueuelen => Some(link.txqueuelen.into()),
        Setting::TxRing => ethtool::tx_ring(&link.name).ok().filter(|(_, most)| *most > 0).map(|(size, _)| size.into()),
        Setting::BqlLimit => {
            bql_files(link).iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).max()
        }
        _ => Some(
            ethtool::offloads(&link.name, offload_names(setting)).ok()?.iter().any(|offload| offload.active).into(),
        ),
    }
}

/// Why the device cannot take `value`, if that can be known beforehand.
pub fn obstacle(link: &Link, setting: Setting, value: u64) -> Option<Error> {
    let (name, key) = (&link.name, setting.name());
    let remove = format!("remove `{key}` from `device`");
    let Some(present) = read(link, setting) else {
        let is_hidden = setting == Setting::BqlLimit && sysfs(link).is_none();
        let fix =
            if is_hidden { "mount /sys for this network namespace, as `ip netns exec` does".into() } else { remove };
        return Some(Error::new(ErrorKind::Missing, format!("`{name}` does not support `{key}`")).fix(fix));
    };
    match setting {
        _ if present == value => None,
        Setting::TxRing => ethtool::tx_ring(name).ok().filter(|(_, most)| value > (*most).into()).map(|(_, most)| {
            Error::new(ErrorKind::Missing, format!("the transmit ring of `{name}` holds at most {most}"))
                .fix(format!("write at most {most}"))
        }),
        _ if setting.is_switch()
            && !ethtool::offloads(name, offload_names(setting)).ok()?.iter().any(|offload| offload.changeable) =>
        {
            Some(
                Error::new(
                    ErrorKind::Missing,
                    format!("the driver of `{name}` keeps `{key}` {}", setting.show(present)),
                )
                .fix(remove),
            )
        }
        _ => None,
    }
}

pub(super) fn write(link: &Link, setting: Setting, value: u64, socket: &mut Socket) -> Result<()> {
    let action = || format!("set {} on `{}`", setting.name(), link.name);
    match setting {
        Setting::Txqueuelen => {
            return socket.set_txqueuelen(link.index, value as u32).during(ErrorKind::Kernel, action);
        }
        Setting::TxRing => ethtool::set_tx_ring(&link.name, value as u32).during(ErrorKind::Kernel, action),
        Setting::BqlLimit => bql_files(link)
            .iter()
            .try_for_each(|file| fs::write(file, value.to_string()))
            .during(ErrorKind::Kernel, action),
        _ => ethtool::set_offloads(&link.name, offload_names(setting), value == 1).during(ErrorKind::Kernel, action),
    }?;
    // A driver may accept a request and then round it, or leave an offload as it was.
    let Some(kept) = read(link, setting).filter(|kept| *kept != value) else { return Ok(()) };
    let (key, asked, kept) = (setting.name(), setting.show(value), setting.show(kept));
    Err(Error::new(ErrorKind::Missing, format!("the driver of `{}` turns `{key}` {asked} into {kept}", link.name))
        .fix(format!("write {kept}, or remove `{key}` from `device`")))
}
