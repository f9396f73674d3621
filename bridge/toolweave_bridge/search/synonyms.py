"""Everyday English, and the words that tools tend to use for the same thing. It names no tool and no product."""

# The words on a line may stand for each other.
_ALIKE = """
get fetch retrieve read load obtain
list show view display describe enumerate
create make add new generate
write save store put persist
delete remove erase forget discard
edit change modify update alter replace
search find look lookup locate query
run execute evaluate invoke
start begin launch
stop cancel abort kill terminate close
send post publish submit
copy duplicate clone
move rename
convert transform
merge combine join
sort order rank
compress zip gzip archive
wait sleep pause
check verify validate
choose select pick
calculate compute
reply answer respond
summary summarize overview
folder directory dir
image picture photo screenshot
chart graph plot diagram
spreadsheet workbook worksheet sheet
database db sql
row record
column field
repository repo
web website webpage site url
email mail
message chat
issue ticket bug
task todo
event meeting appointment
user person people member
customer client buyer
comment note remark
price cost quote
place location address
information info detail metadata
settings configuration config preferences
javascript js
document doc
"""

# The words before a colon may stand for those after it, and not the other way round.
_ONE_WAY = """
open visit go browse: navigate
open see inspect: read show
remember memorize: memory store save add create
recall know: memory knowledge search retrieve
forget: memory knowledge
drop clear rid: delete remove
web website webpage site: browser
fact: knowledge observation
changed changes compare: diff difference
history recent: log
what: content list
who: author user
today now: current time
date clock: time
big large: size
draw start: create
put add: insert
turn: convert
enter: type fill input
press tap: click
scrape extract: read content
link connect: relation
tab: sheet
document: file
data numbers: values
bold italic color colour style: format font
total plus: sum
"""


def synonyms() -> list[tuple[str, str]]:
    """List each word that someone may search for, paired with each that a tool may have in its place."""
    groups = [(line, line) for line in _ALIKE.splitlines()]
    groups += [(sought, used) for sought, _, used in (line.partition(":") for line in _ONE_WAY.splitlines())]
    return [(one, other) for sought, used in groups for one in sought.split() for other in used.split() if one != other]
