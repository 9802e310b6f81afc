# Smoking. No code is in two levels.
# Model-labelled, with no clinical review; README.md explains the fields.

edh_smoking_non:
  about: Never or non-smoker
  read: 1371 137L
  concepts: >-
    266919005 8392000 87739003 105539002 105540000 105541001 160618006 360918006 360929005 405746006
    221000119102
  loinc: LA18978-9
  names: [Never smoker, Never smoked, Never smoked tobacco, Non-smoker, Nonsmoker,
          Never used tobacco or its derivatives]

edh_smoking_ex:
  about: Ex-smoker
  read: 1377-137B 137F 137K 137N 137O 137S 137T 137j 137l
  concepts: >-
    8517006 53896009 160617001 160620009 160621008 160625004 228486009 266921000 266922007 266923002
    266924008 266925009 266928006 281018007 360890004 360900008 449368009 449369001 735128000
    1221000175102 48031000119106 492191000000103 517211000000106 1092031000000108 1092041000000104
    1092071000000105 1092091000000109 1092111000000104 1092131000000107
  loinc: LA15920-4
  names: [Ex-smoker, Ex-cigarette smoker, Former smoker, Former tobacco smoker, Past smoker]

edh_smoking_light:
  about: Light smoker, or a smoker of an unknown amount
  read: 137.. 1372 1373 137C 137D 137G 137H 137J 137M 137P-137R 137V 137X-137f 137h 137m 137o
  concepts:
    # Under 10 a day
    - 428061000124105 160603005 230059006 230060001 266920004 428041000124106
    # An unknown amount
    - 77176002 89765005 394871007 394873005 160612007 308438006 59978006 65568007 82302008 160616005
      160619003 225934006 394872000 449868002 698289004 203191000000107
  loinc: LA18976-3 LA18977-1 LA18979-7 LA18982-1 LA20356-4
  names: [Smoker, Current smoker, Current tobacco smoker, Current every day smoker,
          Current some day smoker, Daily smoker, Occasional smoker, Smokes tobacco daily,
          Cigarette smoker, Cigar smoker, Pipe smoker, Light cigarette smoker]

edh_smoking_mod:
  about: Moderate smoker, of 10 to 19 a day
  read: 1374
  concepts:
    - 160604004 56578002 230062009
    # The US "heavy tobacco smoker", here and in LOINC, starts at 10 a day
    - 428071000124103
  loinc: LA18981-3
  names: [Moderate cigarette smoker]

edh_smoking_heavy:
  about: Heavy smoker, of 20 or more a day
  read: 1375 1376
  concepts: 160605003 160606002 56771006 230063004 230064005 230065006
  names: [Heavy cigarette smoker, Very heavy cigarette smoker]
