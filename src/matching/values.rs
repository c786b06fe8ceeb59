//! A set of numbers.

use smallvec::SmallVec;

/// Both ends are included.
pub type Interval = (u128, u128);

/// Sorted intervals that neither overlap nor touch, so that equal sets are equal values.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Values(Intervals);

/// Most sets have one, and a large policy makes them by the hundred thousand.
type Intervals = SmallVec<[Interval; 1]>;

impl FromIterator<Interval> for Values {
    fn from_iter<I: IntoIterator<Item = Interval>>(intervals: I) -> Self {
        let mut intervals: Intervals = intervals.into_iter().filter(|(low, high)| low <= high).collect();
        intervals.sort();
        intervals.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        intervals.shrink_to_fit();
        Self(intervals)
    }
}

impl From<Interval> for Values {
    fn from((low, high): Interval) -> Self {
        if low <= high { Self([(low, high)].into()) } else { Self::default() }
    }
}

impl Values {
    pub fn one(value: impl Into<u128>) -> Self {
        let value = value.into();
        (value, value).into()
    }

    pub fn each(values: impl IntoIterator<Item = impl Into<u128>>) -> Self {
        values.into_iter().map(Into::into).map(|value| (value, value)).collect()
    }

    pub fn intervals(&self) -> &[Interval] {
        &self.0
    }

    /// Every value, so only for fields that have few.
    pub fn points(&self) -> impl Iterator<Item = u128> {
        self.0.iter().flat_map(|(low, high)| *low..=*high)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn least(&self) -> Option<u128> {
        self.0.first().map(|(low, _)| *low)
    }

    pub fn only(&self) -> Option<u128> {
        self.least().filter(|least| self.0[..] == [(*least, *least)])
    }

    /// The intervals that reach into `(low, high)`.
    pub fn overlapping(&self, (low, high): Interval) -> &[Interval] {
        &self.0[self.0.partition_point(|own| own.1 < low)..self.0.partition_point(|own| own.0 <= high)]
    }

    pub fn contains(&self, value: u128) -> bool {
        self.spans((value, value))
    }

    pub fn spans(&self, (low, high): Interval) -> bool {
        matches!(self.overlapping((low, high)), [only] if only.0 <= low && high <= only.1)
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|interval| self.spans(*interval))
    }

    pub fn meets(&self, other: &Self) -> bool {
        let (few, many) = self.by_length(other);
        few.0.iter().any(|interval| !many.overlapping(*interval).is_empty())
    }

    pub fn intersect(&self, other: &Self) -> Self {
        let (few, many) = self.by_length(other);
        let clipped = |&(low, high): &Interval| {
            many.overlapping((low, high)).iter().map(move |own| (own.0.max(low), own.1.min(high)))
        };
        Self(few.0.iter().flat_map(clipped).collect())
    }

    pub fn union(&self, other: &Self) -> Self {
        self.0.iter().chain(&other.0).copied().collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut left = Intervals::new();
        for &(low, high) in &self.0 {
            let mut start = Some(low);
            for hole in other.overlapping((low, high)) {
                left.extend(start.filter(|start| *start < hole.0).map(|start| (start, hole.0 - 1)));
                start = hole.1.checked_add(1);
            }
            left.extend(start.filter(|start| *start <= high).map(|start| (start, high)));
        }
        Self(left)
    }

    /// The fewest aligned blocks, each a power of two long, that make up the set.
    pub fn blocks(&self) -> impl Iterator<Item = Interval> {
        self.0.iter().flat_map(|&(low, high)| {
            let block = move |start: u128| {
                let fits = (high - start).checked_add(1).map_or(u128::BITS, u128::ilog2);
                (start, start | !u128::MAX.unbounded_shl(start.trailing_zeros().min(fits)))
            };
            std::iter::successors(Some(block(low)), move |(_, end)| (*end < high).then(|| block(end + 1)))
        })
    }

    fn by_length<'a>(&'a self, other: &'a Self) -> (&'a Self, &'a Self) {
        if self.0.len() <= other.0.len() { (self, other) } else { (other, self) }
    }
}
