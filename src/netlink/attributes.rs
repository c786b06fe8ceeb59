//! Netlink attributes and C structs, for the kinds that netlink-packet-route does not type.

use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED};

/// Attributes, or the fields of a struct, on their way to the kernel.
#[derive(Default)]
pub struct Bytes(pub Vec<u8>);

impl Bytes {
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn words(self, words: &[u32]) -> Self {
        words.iter().fold(self, |bytes, word| bytes.raw(&word.to_ne_bytes()))
    }

    pub fn attr(mut self, kind: u16, value: &[u8]) -> Self {
        let attribute = DefaultNla::new(kind, value.into());
        let start = self.0.len();
        self.0.resize(start + attribute.buffer_len(), 0);
        attribute.emit(&mut self.0[start..]);
        self
    }

    pub fn attr_u32(self, kind: u16, value: u32) -> Self {
        self.attr(kind, &value.to_ne_bytes())
    }

    pub fn attr_text(self, kind: u16, text: &str) -> Self {
        self.attr(kind, format!("{text}\0").as_bytes())
    }

    pub fn nest(self, kind: u16, inner: Self) -> Self {
        self.attr(kind | NLA_F_NESTED, &inner.0)
    }

    /// A rate that does not fit its 32-bit field follows in an attribute of its own.
    pub fn rate64(self, kind: u16, rate: u64) -> Self {
        if rate > u32::MAX.into() { self.attr(kind, &rate.to_ne_bytes()) } else { self }
    }

    /// `struct tc_ratespec`. With its link layer given, the kernel needs no rate table.
    pub fn ratespec(self, spec: RateSpec) -> Self {
        let linklayer = if spec.atm { LINKLAYER_ATM } else { LINKLAYER_ETHERNET };
        let fields =
            self.raw(&[0, linklayer]).raw(&spec.overhead.to_ne_bytes()).raw(&[0, 0]).raw(&spec.mpu.to_ne_bytes());
        fields.words(&[spec.rate.try_into().unwrap_or(u32::MAX)])
    }
}

pub const LINKLAYER_ETHERNET: u8 = 1;
pub const LINKLAYER_ATM: u8 = 2;

#[derive(Clone, Copy, PartialEq)]
pub struct RateSpec {
    pub rate: u64,
    pub overhead: u16,
    pub mpu: u16,
    pub atm: bool,
}

/// Bytes from the kernel. What a shorter struct of an older kernel lacks reads as zero.
#[derive(Clone, Copy, Default)]
pub struct View<'a>(pub &'a [u8]);

impl<'a> View<'a> {
    pub fn attributes(self) -> impl Iterator<Item = (u16, View<'a>)> {
        let mut rest = self;
        std::iter::from_fn(move || {
            let (length, kind) = (usize::from(rest.u16(0)), rest.u16(2) & libc::NLA_TYPE_MASK as u16);
            let value = View(rest.0.get(4..length)?);
            rest = rest.skip(length.next_multiple_of(4));
            Some((kind, value))
        })
    }

    pub fn get(self, kind: u16) -> Option<View<'a>> {
        self.attributes().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// Empty where the attribute is absent.
    pub fn at(self, kind: u16) -> View<'a> {
        self.get(kind).unwrap_or_default()
    }

    /// The ids of the attributes that are not among `known`.
    pub fn others(self, known: &[u16]) -> Vec<u16> {
        self.attributes().map(|(id, _)| id).filter(|id| !known.contains(id)).collect()
    }

    pub fn is_zero(self) -> bool {
        self.0.iter().all(|byte| *byte == 0)
    }

    pub fn skip(self, bytes: usize) -> View<'a> {
        View(self.0.get(bytes..).unwrap_or_default())
    }

    fn array<const N: usize>(self, offset: usize) -> [u8; N] {
        self.skip(offset).0.first_chunk().copied().unwrap_or([0; N])
    }

    pub fn u8(self, offset: usize) -> u8 {
        self.array::<1>(offset)[0]
    }

    pub fn u16(self, offset: usize) -> u16 {
        u16::from_ne_bytes(self.array(offset))
    }

    pub fn u32(self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.array(offset))
    }

    /// An attribute's value, whatever its width.
    pub fn number(self) -> u64 {
        match self.0.len() {
            1 => self.u8(0).into(),
            2 => self.u16(0).into(),
            8 => u64::from_ne_bytes(self.array(0)),
            _ => self.u32(0).into(),
        }
    }

    pub fn u64(self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.array(offset))
    }

    pub fn text(self) -> String {
        String::from_utf8_lossy(self.0).trim_end_matches('\0').into()
    }

    pub fn ratespec(self, offset: usize, rate64: Option<View>) -> RateSpec {
        let spec = self.skip(offset);
        RateSpec {
            rate: rate64.map_or(spec.u32(8).into(), View::number),
            overhead: spec.u16(2),
            mpu: spec.u16(6),
            atm: spec.u8(1) & 0xf == LINKLAYER_ATM,
        }
    }
}
