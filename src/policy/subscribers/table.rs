//! ShapedDevices.csv as rows of the cells that matter, each with its place.

use std::ops::Range;

use strum::VariantArray;

use super::simplified;
use crate::diagnostic::{Code, Span};
use crate::matching::syntax::parse_network;
use crate::policy::At;
use crate::policy::reader::Reader;

const DELIMITERS: [char; 3] = [',', ';', '\t'];
const MOST_LINES_ABOVE_HEADER: usize = 20;
/// A line with as many delimiters is a row, and no part of a comment.
const ROW_DELIMITERS: usize = 6;

#[derive(Clone, Copy, PartialEq, strum::Display, VariantArray)]
pub enum Heading {
    #[strum(to_string = "Circuit ID")]
    Circuit,
    #[strum(to_string = "Parent Node")]
    Parent,
    #[strum(to_string = "Parent Node ID")]
    ParentId,
    IPv4,
    IPv6,
    #[strum(to_string = "Upload Min Mbps")]
    UploadMin,
    #[strum(to_string = "Download Min Mbps")]
    DownloadMin,
    #[strum(to_string = "Upload Max Mbps")]
    UploadMax,
    #[strum(to_string = "Download Max Mbps")]
    DownloadMax,
}

impl Heading {
    /// The first releases' titles have no unit.
    fn titled(title: &str) -> Option<Self> {
        let bare = |title: &str| simplified(title).trim_end_matches("mbps").to_string();
        let title = bare(title);
        Self::VARIANTS.iter().copied().find(|column| bare(&column.to_string()) == title)
    }
}

pub struct Sheet<'a> {
    path: &'a str,
    /// From the header on.
    text: &'a str,
    offset: usize,
    delimiter: char,
    records: csv::Reader<&'a [u8]>,
    /// For each of the header's cells.
    columns: Vec<Option<Heading>>,
    /// The cells of the row before.
    last_width: usize,
    pub header: Span,
}

pub struct SheetRow {
    cells: csv::StringRecord,
    spans: Vec<Span>,
}

impl<'a> Sheet<'a> {
    pub fn open(path: &'a str, whole: &'a str, needs_parents: bool, reader: &mut Reader) -> Option<Self> {
        let lines = whole.split(['\r', '\n']).filter(|line| !line.is_empty()).take(MOST_LINES_ABOVE_HEADER + 1);
        let known =
            |(line, delimiter): &(&str, char)| line.split(*delimiter).take(256).filter_map(Heading::titled).count();
        let candidates = lines.flat_map(|line| DELIMITERS.map(|delimiter| (line, delimiter)));
        let best = candidates.min_by_key(|candidate| std::cmp::Reverse(known(candidate)));
        let Some((line, delimiter)) = best.filter(|best| known(best) > 1) else {
            let fix =
                "begin with the columns' titles, such as `Circuit ID,Parent Node,IPv4`, between commas or semicolons";
            return reader.refuse(Code::Syntax, Span::in_file(path, 0..1), "the table has no header", fix);
        };
        let offset = line.as_ptr().addr() - whole.as_ptr().addr();
        let header = Span::in_file(path, offset..offset + line.len());
        if whole[..offset].split(DELIMITERS).any(|cell| parse_network(cell.trim_matches('"')).is_ok()) {
            return reader.refuse(Code::Syntax, header, "there are rows above this header", "move it to the top");
        }
        let text = &whole[offset..];
        let mut builder = csv::ReaderBuilder::new();
        let records = builder.delimiter(delimiter as u8).has_headers(false).flexible(true).from_reader(text.as_bytes());
        let mut table = Self { path, text, offset, delimiter, records, columns: Vec::new(), last_width: 0, header };
        table.read_titles(needs_parents, reader).then_some(table)
    }

    fn read_titles(&mut self, needs_parents: bool, reader: &mut Reader) -> bool {
        let (Some(titles), errors_before) = (self.record(), reader.problems.errors()) else { return false };
        for (title, span) in titles.cells.iter().zip(&titles.spans) {
            let column = Heading::titled(title);
            if let Some(column) = column.filter(|_| self.columns.contains(&column)) {
                let message = format!("two columns are titled `{column}`");
                reader.problems.error(Code::DuplicateKey, *span, message, "remove or rename one of them");
                return false;
            }
            self.columns.push(column);
        }
        let is_needed = |column: Heading| column != Heading::ParentId && (column != Heading::Parent || needs_parents);
        for column in Heading::VARIANTS.iter().filter(|own| is_needed(**own) && !self.columns.contains(&Some(**own))) {
            let message = format!("the table has no column `{column}`");
            reader.problems.error(Code::MissingKey, self.header, message, "add it, or give its column that title");
        }
        reader.problems.errors() == errors_before
    }

    /// The sign that can only start a fraction, beside this delimiter.
    pub fn decimal_sign(&self) -> Option<char> {
        match self.delimiter {
            ',' => Some('.'),
            ';' => Some(','),
            _ => None,
        }
    }

    /// Empty where the table lacks the column.
    pub fn cell<'r>(&self, row: &'r SheetRow, column: Heading) -> At<&'r str> {
        let place = self.columns.iter().position(|own| *own == Some(column));
        let text = place.and_then(|place| row.cells.get(place)).unwrap_or_default();
        At { value: text.trim(), span: row.spans[place.unwrap_or(0).min(row.spans.len() - 1)] }
    }

    /// Each of the values that a cell lists.
    pub fn items(&self, row: &SheetRow, column: Heading) -> impl Iterator<Item = At<&'a str>> {
        let (text, span) = (self.text, self.cell(row, column).span);
        let raw = &text[span.start as usize - self.offset..span.end as usize - self.offset];
        let items = raw.split(|c: char| c.is_whitespace() || ",;\"".contains(c)).filter(|item| !item.is_empty());
        items.map(move |item| {
            let start = item.as_ptr().addr() - text.as_ptr().addr();
            At { value: item, span: self.span(start..start + item.len()) }
        })
    }

    /// The next that holds a subscriber; `Some(None)` for one that was refused.
    pub fn next_row(&mut self, reader: &mut Reader) -> Option<Option<SheetRow>> {
        loop {
            let row = self.record()?;
            if let Some(place) = row.cells.iter().position(|cell| self.swallows_rows(cell)) {
                let fix = "close it, and write a quote inside a cell as `\"\"`";
                reader.problems.error(Code::Syntax, row.spans[place], "this quote is not closed on its row", fix);
                return None;
            }
            let first = row.cells.get(0).unwrap_or_default().trim();
            let is_quoted = self.text[row.spans[0].start as usize - self.offset..].starts_with('"');
            let is_comment = first.starts_with('#') && !is_quoted && !is_formula_error(first);
            let has_address = |column| self.items(&row, column).any(|item| parse_network(item.value).is_ok());
            if is_comment && [Heading::IPv4, Heading::IPv6].into_iter().any(has_address) {
                let message = "this row starts with `#`, so it is a comment, and its addresses have no class";
                let fix = "if the `#` is part of a name, put quotes around the cell; else delete the row";
                reader.problems.warn(Code::NoEffect, row.spans[0], message, fix);
            }
            let repeats_header = self.cell(&row, Heading::IPv4).value.eq_ignore_ascii_case("ipv4");
            if !is_comment && !repeats_header && row.cells.iter().any(|cell| !cell.trim().is_empty()) {
                return Some(self.fits(&row, reader).then_some(row));
            }
        }
    }

    fn swallows_rows(&self, cell: &str) -> bool {
        cell.split(['\r', '\n']).skip(1).any(|line| line.matches(self.delimiter).count() >= ROW_DELIMITERS)
    }

    /// Cells that have moved to another column could still pass for rates.
    fn fits(&mut self, row: &SheetRow, reader: &mut Reader) -> bool {
        let (width, titles, last) = (row.cells.len(), self.columns.len(), row.spans[row.spans.len() - 1]);
        let needed = self.columns.iter().rposition(Option::is_some).map_or(0, |place| place + 1);
        let ends_file = last.end as usize == self.offset + self.text.len();
        let fix = match std::mem::replace(&mut self.last_width, width) {
            _ if width > titles => format!("put quotes around each value with a `{}` in it", self.delimiter),
            before if ends_file && width < before => "the file may have been cut short; export it again".into(),
            _ if width < needed => "give it a cell for each title, even an empty one".into(),
            _ => return true,
        };
        let (span, message) = (row.spans[titles.min(width - 1)], format!("this row has {width} cells"));
        reader.problems.error(Code::Syntax, span, format!("{message}, and the header has {titles}"), fix);
        false
    }

    fn record(&mut self) -> Option<SheetRow> {
        let (mut cells, from) = (csv::StringRecord::new(), self.records.position().byte() as usize);
        self.records.read_record(&mut cells).ok().filter(|has_more| *has_more)?;
        let raw = self.text.get(from..self.records.position().byte() as usize)?;
        let mut start = from + raw.len() - raw.trim_start_matches(['\r', '\n']).len();
        // The crate tells where a record is, and not where its cells are.
        let mut next_span = |_| {
            let length = self.cell_length(self.text.get(start..).unwrap_or_default());
            let span = self.span(start.min(self.text.len())..(start + length).min(self.text.len()));
            start += length + 1;
            span
        };
        Some(SheetRow { spans: (0..cells.len().max(1)).map(&mut next_span).collect(), cells })
    }

    fn cell_length(&self, rest: &str) -> usize {
        let mut quoted = 0;
        while rest[quoted..].starts_with('"') {
            quoted = rest[quoted + 1..].find('"').map_or(rest.len(), |close| quoted + close + 2);
        }
        rest[quoted..].find([self.delimiter, '\r', '\n']).map_or(rest.len(), |end| quoted + end)
    }

    fn span(&self, range: Range<usize>) -> Span {
        Span::in_file(self.path, self.offset + range.start..self.offset + range.end)
    }
}

/// What a spreadsheet leaves where a formula failed.
pub fn is_formula_error(cell: &str) -> bool {
    ["#N/A", "#NV", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!"].contains(&cell)
}
