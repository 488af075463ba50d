"""Words that say little about a subject, and English forms that no stemmer can relate."""

import re

_FILLERS = """
a about above actually after again ahead all alright also am an and any anything anyway are as at be because been before
being between both but by ca can continue could did do does doing done down during each either ever few for from great
had has have having he hello her here hers herself hey hi him himself his how i if in into is it its itself just kind
let me might more most much must my myself no nor not of off ok okay on once only or other our ours out over own please
proceed really shall she should so some something sorry such sure than thank thanks that the their theirs them
themselves then there these they this those through to too under until up upon us very was we were what when where
whether which while who whom whose why will with wo would yeah yes you your yours
"""
FILLERS = frozenset(_FILLERS.split())

# Assent, thanks, greetings and "go on" in other languages. Some are English words too, so they count as fillers only
# in a query that has nothing else.
_COURTESIES = """
k kk yep yup nope cool nice fine good perfect awesome thx ty bye go got sounds looks lgtm next keep going right
sí si vale gracias muchas claro bien muy bueno hola adelante sigue continúa perfecto de acuerdo por favor listo
sim não obrigado obrigada muito certo tudo bem olá pode continuar perfeito sì grazie mille va bene ciao perfetto avanti
oui non merci beaucoup d'accord bonjour salut parfait très continuez vas-y super
ja nein danke vielen dank schön bitte gut sehr weiter genau alles klar hallo perfekt mach nee bedankt prima goed
tak nie dzięki dziękuję dobrze evet hayır tamam teşekkürler devam ya terima kasih lanjut tack
да нет ок спасибо большое хорошо ладно отлично понятно давай продолжай дальше привет так дякую добре
好 好的 好吧 可以 行 嗯 对 是的 谢谢 謝謝 多谢 继续 请继续 明白 明白了 收到 你好 没问题
はい いいえ うん ありがとう ありがとうございます 了解 了解です わかりました
続けて 続けてください お願いします こんにちは
네 예 아니요 좋아요 감사합니다 고마워요 알겠습니다 계속 안녕하세요
نعم لا شكرا حسنا تمام مرحبا हाँ नहीं ठीक है धन्यवाद शुक्रिया כן לא תודה ครับ ค่ะ ขอบคุณ
"""
COURTESIES = frozenset(_COURTESIES.split())

# What makes a lower-cased text a question: a mark that ends it or its first sentence, or else its words.
ASKING = re.compile(
    r"[?？؟]\W*$|^[^.!。！]*[?？؟]"
    r"|^(?:please )?(?:wh(?:at|en|ere|ich|o|om|ose|y)|how|did|remind|recall|tell me|(?:do|can|could) you)\b"
    r"|^(?:qué|cuál|cuándo|dónde|quién|cuánt[oa]s?|recuérdame|qual|quel(?:le)?s?|combien|rappelle"
    r"|wann|wo|wer|wie|welche[mnrs]?|что|когда|где|кто|как\w{0,3}|сколько|напомни)\b"
    r"|什么|什麼|多少|哪|(?:吗|嗎|か|っけ|까|나요)[.。]?$"
)

# These turn up in talk of any subject. A short history cannot show that, as it has each of them only once or twice.
_EVERYDAY = """
able add already always another appreciate around ask available away back bad best better big bit call case change check
come course currently day different else end enough even every everything feel find fine first get give glad go good
guess happen help hope however instead issue keep know last later like likely little long look lot make many may maybe
mean mention need never new next nice nothing now one option part perfect possible pretty problem put quick quite rather
real remember right same say see seem set since sound start still stop stuff take talk tell thing think though time
today try type understand use user want way well within without wonder work yet
"""
EVERYDAY = frozenset(_EVERYDAY.split())

# Pronouns, particles and question words of Chinese, Japanese and Korean.
FILLER_CHARACTERS = frozenset(
    "的了吗呢吧啊呀是在有和与或我你他她它们这那哪什么怎谁请个也都就还把被给嗎們這麼誰請個還"
    "のはがをにでともへかですますしたてだいるなん私何은는이가을를에의도요"
)

_IRREGULAR = """
become became; begin began begun; break broke broken; bring brought; build built; buy bought; catch caught;
child children; choose chose chosen; come came; draw drew drawn; drink drank drunk; drive drove driven; eat ate eaten;
fall fell fallen; feed fed; feel felt; fight fought; find found; fly flew flown; foot feet; forget forgot forgotten;
freeze froze frozen; get got gotten; give gave given; go went gone goes; grow grew grown; hear heard; hide hid hidden;
hold held; hang hung; keep kept; know knew known; lead led; lend lent; lose lost; make made; man men; mean meant;
meet met; mouse mice; pay paid; person people; ride rode ridden; run ran; say said; see saw seen; sell sold; send sent;
shoot shot; show shown; sing sang sung; sit sat; sleep slept; speak spoke spoken; spend spent; stand stood;
steal stole stolen; swim swam; take took taken; teach taught; tell told; think thought; throw threw thrown; tooth teeth;
understand understood; wake woke; wear wore worn; win won; woman women; write wrote written
"""
BASE_FORMS = {form: forms[0] for forms in map(str.split, _IRREGULAR.split(";")) for form in forms[1:]}
