/* The string formats of JSON Schema, each as the common forms that its RFC allows. */
#include "text/grammar/regex/parse.h"
#include "text/grammar/schema/schema.h"

#define HEX "[0-9A-Fa-f]"
#define PERCENT "%" HEX HEX

#define LEAP_YEAR "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(?!0000)([0-9]{4}-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define HOUR_AND_MINUTE "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME HOUR_AND_MINUTE ":[0-5][0-9](\\.[0-9]{1,9})?(Z|[+-]" HOUR_AND_MINUTE ")"
#define DURATION_TIME "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
#define DURATION_DATE "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

#define LABEL "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
#define EMAIL_WORD "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
/* So many groups before a "::", and up to so many after it. */
#define SHORTENED(n_before, n_more_after)                                                                    \
    "|(" GROUP ":){" #n_before "}:(" GROUP "(:" GROUP "){0," #n_more_after "})?"
#define IPV6                                                                                                 \
    "(" GROUP ":){7}" GROUP "|::(" GROUP "(:" GROUP "){0,6})?" SHORTENED(1, 5) SHORTENED(2, 4)               \
        SHORTENED(3, 3) SHORTENED(4, 2) SHORTENED(5, 1) SHORTENED(6, 0) "|(" GROUP ":){7}:|::ffff:" IPV4

#define NAME_CHARACTER "[A-Za-z0-9._~!$&'()*+,;=-]"
#define PATH_CHARACTER "(" NAME_CHARACTER "|[:@/?]|" PERCENT ")"
#define FRAGMENT "(#" PATH_CHARACTER "*)?"
#define AUTHORITY "((" NAME_CHARACTER "|:)+@)?(" NAME_CHARACTER "*|\\[::1\\])(:[0-9]+)?"
#define AFTER_SCHEME "(//" AUTHORITY "([/?]" PATH_CHARACTER "*)?|(?!//)" PATH_CHARACTER "*)" FRAGMENT
#define SCHEME "[A-Za-z][A-Za-z0-9+.-]*:"
#define VARIABLE "[A-Za-z0-9_]+(\\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,3}|\\*)?"
#define POINTER "(/([^/~]|~[01])*)*"

const regex *schema_format(regex_pool *pool, span name)
{
    static const struct {
        const char *name, *pattern;
    } formats[] = {
        {"date", DATE},
        {"time", TIME},
        {"date-time", DATE "T" TIME},
        {"duration", "P(" DURATION_DATE "(" DURATION_TIME ")?|" DURATION_TIME "|[0-9]+W)"},
        {"email", EMAIL_WORD "(\\." EMAIL_WORD ")*@" LABEL "(\\." LABEL ")+"},
        {"hostname", LABEL "(\\." LABEL ")*"},
        {"ipv4", IPV4},
        {"ipv6", IPV6},
        {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"},
        {"uri", SCHEME AFTER_SCHEME},
        {"uri-reference", "(" SCHEME "|(?![^/?#]*:))" AFTER_SCHEME},
        {"uri-template",
         "([!#$&(-;=?-\\[\\]_a-z~]|" PERCENT "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"},
        {"json-pointer", POINTER},
        {"relative-json-pointer", "(0|[1-9][0-9]*)(#|" POINTER ")"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (span_equal(name, span_of(formats[i].name)))
            return regex_builtin(pool, formats[i].pattern);
    return NULL;
}
