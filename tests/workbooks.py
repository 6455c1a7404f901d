"""Workbooks for tests. openpyxl writes them, and what it cannot write is put into their XML."""

import io
import zipfile

import openpyxl

SHEET = "xl/worksheets/sheet1.xml"


def book_of(*sheets):
    """Each sheet is a list of rows. Every string is text, even if it starts with =."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for number, rows in enumerate(sheets, start=1):
        sheet = book.create_sheet(f"S{number}")
        for line, row in enumerate(rows, start=1):
            for column, value in enumerate(row, start=1):
                if isinstance(value, str):
                    sheet.cell(line, column, value).data_type = "s"
                elif value is not None:
                    sheet.cell(line, column, value)
    return book


def saved(book):
    file = io.BytesIO()
    book.save(file)
    return file.getvalue()


def workbook(*sheets):
    return saved(book_of(*sheets))


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def edited(data, old, new, member=SHEET):
    members = members_of(data)
    assert old.encode() in members[member]
    members[member] = members[member].replace(old.encode(), new.encode())
    return zipped(members)


def with_rows(rows, strings=(), after=""):
    """A workbook with this XML as its rows, its shared strings and what follows the rows."""
    data = workbook([])
    data = edited(data, "<sheetData></sheetData>", f"<sheetData>{rows}</sheetData>{after}")
    members = members_of(data)
    space = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    items = "".join(f"<si>{each}</si>" for each in strings)
    members["xl/sharedStrings.xml"] = f'<sst xmlns="{space}">{items}</sst>'.encode()
    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/sharedStrings"
    link = f'<Relationship Id="s" Type="{kind}" Target="sharedStrings.xml"/></Relationships>'
    data = edited(zipped(members), "</Relationships>", link, "xl/_rels/workbook.xml.rels")
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    entry = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    return edited(data, "</Types>", entry, "[Content_Types].xml")


def text_cell(text):
    return f'<c t="inlineStr"><is><t>{text}</t></is></c>'


def merged(data, reference):
    """openpyxl would make an object for each of the range's cells."""
    merges = f'<mergeCells><mergeCell ref="{reference}"/></mergeCells>'
    return edited(data, "</sheetData>", f"</sheetData>{merges}")


def vast(rows):
    """A few rows, then a styled cell in the last corner, and a merged range of a billion cells."""
    corner = '<row r="1048576"><c r="XFD1048576" s="0"/></row></sheetData>'
    return merged(edited(workbook(rows), "</sheetData>", corner), "E1000:ALL1000000")


def values_of(data):
    """Each sheet's rows as openpyxl reads them, without their empty ends."""
    book = openpyxl.load_workbook(io.BytesIO(data), data_only=True)
    return [[trimmed(row) for row in sheet.values] for sheet in book.worksheets]


def trimmed(row):
    row = list(row)
    while row and row[-1] in (None, ""):
        row.pop()
    return row
