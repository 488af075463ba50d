"""Words that hint at what a sentence does, in the commonest languages.

They only add to what `choosing` works out from the form of a conversation. A sentence with none of them, or in another
language, is still quoted, ranked, and tied to the later ones that share its subject.
"""

import re


def _any_of(words: str, anywhere: str) -> re.Pattern[str]:
    """For lower-cased text. `anywhere` is for scripts that put no spaces around a word."""
    return re.compile(rf"\b(?:{words})\b|{anywhere}")


# It is meant to last: a rule, a preference, or a fact about the speaker.
LASTING = _any_of(
    r"always|never|must|from now on|going forward|in future|make sure|remember|keep in mind|whenever|every time|only"
    r"|prefer\w*|rather|allerg\w+|avoid\w*|dislike|hate|refuse|cannot|can['’]t|do not|don['’]?t|should(?:n['’]t| not)"
    r"|siempre|nunca|jamás|prefiero|evita|sempre|prefiro|mai|preferisco|toujours|jamais|désormais|préfère"
    r"|immer|nie|niemals|ab jetzt|keine?n?|nur|altijd|nooit|alltid|aldrig|zawsze|nigdy|asla|her zaman|daima"
    r"|всегда|никогда|только|нельзя|предпочитаю|завжди|ніколи|selalu|jangan|luôn|đừng",
    r"不要|不得|不能|禁止|请勿|必须|务必|始终|永远|一律|记住|以后|今后|只用|一定|过敏|喜欢|必ず|常に|絶対|ないで|今後|いつも"
    r"|항상|절대|반드시|마세요|앞으로|دائم|أبد|हमेशा|कभी|תמיד|เสมอ|ห้าม",
)

# It takes back something that was said before.
REVERSING = _any_of(
    r"actually|instead|no longer|any ?more|after all|never ?mind|forget|ignore|disregard|scratch|scrap|lift(?:ed|ing)?"
    r"|revoked?|withdraw\w*|changed? (?:my|of) \w+|second thoughts?|take (?:\w+ )?back|i said|told you|earlier|rule"
    r"|correction|(?:can|may|fine|ok|okay|free|allowed)\b[^.!?]{0,60}\b(?:now|again)|now you (?:can|may)"
    r"|ya no|olvida|ahora puedes|esquece|esqueça|já não|dimentica|non più|oublie[sz]?|finalement|plus besoin"
    r"|vergiss|doch|nicht mehr|stattdessen|vergeet|niet meer|zapomnij|już nie|artık|забудь|больше не|теперь|lupakan",
    r"不再|不用|算了|改成|改为|取消|其实|现在可以|やっぱり|やはり|撤回|もう|取り消|이제|취소|더 이상|انس|لم يعد|अब ",
)
