"""The texts and photographs on which the tasks are compared with their oracles."""

SENTENCES = [
    "The ferry to the island leaves at seven, unless the fog is too thick.",
    "I didn't expect much, but it's the best film I've seen this year!",
    "A dull, overlong mess that wastes its cast.",
    "Order #4521 (3 × 2.5 kg) ships on 2026-03-14; write to help@example.org.",
    "  spaces\taround,\r\nlines within, and a no-break\xa0space  ",
    "def mean(xs):\n    return sum(xs) / len(xs)  # [SEP] <s> </s> [MASK] <mask>",
    "Die Straßenbahn nach Köln fährt heute wegen Bauarbeiten nicht.",
    "L'été dernier, nous avons goûté des crêpes à Saint-Malo.",
    "Cafe\u0301 in İstanbul, phở in Hà Nội, and a ﬁne ＦＵＬＬ-width ½.",
    "Поезд в Казань отправляется с третьего пути.",
    "Ο ΟΔΥΣΣΕΑΣ γύρισε στην Ιθάκη ύστερα από είκοσι χρόνια.",
    "今天北京的天气很好，我们去公园散步吧。",
    "東京駅から新幹線に乗って、ｷｮｳﾄへ行きました。",
    "서울의 지하철은 새벽 다섯 시에 운행을 시작합니다.",
    "تفتح المكتبة أبوابها في الساعة التاسعة صباحًا.",
    "הרכבת לחיפה יוצאת בעוד עשר דקות.",
    "आज दिल्ली में बहुत तेज़ बारिश हो रही है।",
    "ร้านนี้ขายก๋วยเตี๋ยวอร่อยมาก",
    "So proud of you 🎉🎉 👩‍👩‍👧 👍🏽 🇧🇷",
    "Yes",
    " ",
    "",
]
PARAGRAPH = (
    "Margaret Okonkwo left Lagos for Edinburgh in the spring, to study how bridges age. Her first "
    "job was with Network Rail, counting the rivets of the Forth Bridge in a wind that never "
    "dropped. Steel tires as people do, she wrote to her brother Chinedu: slowly, and then all at "
    "once. Ten years later the European Commission asked her to inspect a viaduct near Genoa. "
)
# More tokens than any of the models takes.
TOO_LONG = [PARAGRAPH * 8, " ".join(SENTENCES[6:18] * 4)]
TEXTS = [*SENTENCES, PARAGRAPH, *TOO_LONG]

TEXT_PAIRS = [(SENTENCES[1], SENTENCES[2]), (SENTENCES[11], "Yes"), (PARAGRAPH * 3, PARAGRAPH * 5)]

DOCUMENTS = [*SENTENCES[:3], SENTENCES[6], SENTENCES[11], "", PARAGRAPH, TOO_LONG[0]]
# With the last query, both halves of a pair are cut.
QUERIES = {
    "When does the boat depart?": DOCUMENTS,
    "who inspected the viaduct near Genoa": DOCUMENTS,
    "北京的天气": DOCUMENTS[:6],
    PARAGRAPH * 4: DOCUMENTS[-2:],
}

ENTITY_TEXTS = [
    "Ada Lovelace met Charles Babbage in London, long before IBM or Hewlett-Packard existed.",
    "🎉 Zoë Ångström and José Nuñez flew from São Paulo to Zürich with Lufthansa.",
    "Yuri Gagarin (Юрий Гагарин) never saw Beijing (北京), 서울 or Ouagadougou.",
    "O'Brien's team at AT&T beat the U.S. Navy in St. Louis,\nsaid\tReuters.",
    "Rene\u0301e Zellweger likes New   York and Czechoslovakian beer.",
    "nothing here has a name",
    "",
    PARAGRAPH,
    TOO_LONG[0],
]
AGGREGATION_STRATEGIES = ["none", "simple", "first", "average", "max"]

# By the package that ships each. They include a grey one, and one with an alpha channel.
SHIPPED_PHOTOS = {
    "china.jpg": ("scikit-learn", "sklearn/datasets/images"),
    "flower.jpg": ("scikit-learn", "sklearn/datasets/images"),
    "rocket.jpg": ("scikit-image", "skimage/data"),
    "astronaut.png": ("scikit-image", "skimage/data"),
    "camera.png": ("scikit-image", "skimage/data"),
    "chelsea.png": ("scikit-image", "skimage/data"),
    "coffee.png": ("scikit-image", "skimage/data"),
    "horse.png": ("scikit-image", "skimage/data"),
}
# Made from those: a portrait that is stored on its side, as phones do, and a lossy WebP.
SIDEWAYS_PHOTO = "sideways.jpg"
WEBP_PHOTO = "coffee.webp"
PHOTOS = [*SHIPPED_PHOTOS, SIDEWAYS_PHOTO, WEBP_PHOTO]
DETECTION_PHOTOS = ["camera.png", "chelsea.png", SIDEWAYS_PHOTO, WEBP_PHOTO]
# The pipeline's default, and one that lets doubtful objects in.
THRESHOLDS = [0.5, 0.1]
